import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.Date;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Time;
import java.sql.Timestamp;
import java.time.Instant;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Calendar;
import java.util.HexFormat;
import java.util.List;
import java.util.Scanner;
import java.util.TimeZone;

/** Answers each line of its input with one line. A line is a command and its arguments, with tabs between. */
public final class JdbcClient {
    private static Connection db;
    private static PreparedStatement prepared;

    public static void main(String[] arguments) {
        try (Scanner lines = new Scanner(System.in)) {
            while (lines.hasNextLine()) {
                String[] parts = lines.nextLine().split("\t");
                try {
                    System.out.println(answer(parts[0], Arrays.copyOfRange(parts, 1, parts.length)));
                } catch (SQLException | RuntimeException refusal) {
                    System.out.println(("refused: " + refusal + " " + refusal.getCause()).replace('\n', ' '));
                }
            }
        }
    }

    private static String answer(String command, String[] given) throws SQLException {
        return switch (command) {
            case "tables" -> text(db.getMetaData().getTables(null, given[0], given[1], null), "TABLE_NAME", "TABLE_TYPE");
            case "columns" -> text(
                    db.getMetaData().getColumns(null, given[0], given[1], "%"), Arrays.copyOfRange(given, 2, given.length));
            case "keys" -> text(db.getMetaData().getPrimaryKeys(null, given[0], given[1]), "COLUMN_NAME", "KEY_SEQ");
            case "executeBatch" -> Arrays.toString(prepared.executeBatch());
            case "execute" -> {
                try (PreparedStatement once = prepared) {
                    bind(given);
                    yield once.getMetaData().getColumnCount() == 0 ? "wrote " + once.executeUpdate() : text(once.executeQuery());
                }
            }
            case "statement" -> {
                try (Statement statement = db.createStatement()) {
                    yield statement.execute(given[0]) ? text(statement.getResultSet()) : "wrote " + statement.getUpdateCount();
                }
            }
            default -> {
                act(command, given);
                yield "ok";
            }
        };
    }

    private static void act(String command, String[] given) throws SQLException {
        switch (command) {
            case "connect" -> db = DriverManager.getConnection(given[0]);
            case "close" -> db.close();
            case "setAutoCommit" -> db.setAutoCommit(Boolean.parseBoolean(given[0]));
            case "commit" -> db.commit();
            case "rollback" -> db.rollback();
            case "prepare" -> prepared = db.prepareStatement(given[0]);
            case "addBatch" -> {
                bind(given);
                prepared.addBatch();
            }
            default -> throw new AssertionError(command);
        }
    }

    /** Each value is a type, a space and a text. */
    private static void bind(String[] values) throws SQLException {
        for (int place = 1; place <= values.length; place++) {
            String[] parts = values[place - 1].split(" ", 2);
            String text = parts[parts.length - 1];
            switch (parts[0]) {
                case "null" -> prepared.setObject(place, null);
                case "boolean" -> prepared.setBoolean(place, Boolean.parseBoolean(text));
                case "int" -> prepared.setInt(place, Integer.parseInt(text));
                case "long" -> prepared.setLong(place, Long.parseLong(text));
                case "float" -> prepared.setFloat(place, Float.parseFloat(text));
                case "double" -> prepared.setDouble(place, Double.parseDouble(text));
                case "decimal" -> prepared.setBigDecimal(place, new BigDecimal(text));
                case "text" -> prepared.setString(place, text);
                case "bytes" -> prepared.setBytes(place, HexFormat.of().parseHex(text));
                case "date" -> prepared.setDate(place, Date.valueOf(text));
                case "time" -> prepared.setTime(place, Time.valueOf(text));
                case "local" -> prepared.setTimestamp(place, Timestamp.valueOf(text));
                case "instant" -> prepared.setTimestamp(place, Timestamp.from(Instant.parse(text)));
                case "utc" -> prepared.setTimestamp(place, Timestamp.from(Instant.parse(text)), utc());
                case "ints" -> prepared.setObject(place, Arrays.stream(text.split(",")).map(Integer::valueOf).toList());
                default -> throw new AssertionError(parts[0]);
            }
        }
    }

    /** The named columns, or else all. */
    private static String text(ResultSet rows, String... names) throws SQLException {
        try (rows) {
            List<String> lines = new ArrayList<>();
            while (rows.next()) {
                List<String> cells = new ArrayList<>();
                for (int at = 0; at < (names.length > 0 ? names.length : rows.getMetaData().getColumnCount()); at++) {
                    cells.add(cell(rows, names.length > 0 ? rows.findColumn(names[at]) : at + 1));
                }
                lines.add(String.join("|", cells));
            }
            return lines.isEmpty() ? "no row" : String.join("; ", lines);
        }
    }

    /** A column's label can choose how it is read. */
    private static String cell(ResultSet rows, int column) throws SQLException {
        Object value = switch (rows.getMetaData().getColumnLabel(column)) {
            case "instant" -> rows.getObject(column, Instant.class);
            case "local" -> rows.getObject(column, LocalDateTime.class);
            case "utc" -> rows.getTimestamp(column, utc()).toInstant();
            case "stamp" -> rows.getTimestamp(column).toInstant();
            case "string" -> rows.getString(column);
            default -> rows.getObject(column);
        };
        if (value instanceof java.sql.Array list) {
            return Arrays.toString((Object[]) list.getArray());
        }
        return value instanceof byte[] bytes ? HexFormat.of().formatHex(bytes) : String.valueOf(value);
    }

    private static Calendar utc() {
        return Calendar.getInstance(TimeZone.getTimeZone("UTC"));
    }
}
