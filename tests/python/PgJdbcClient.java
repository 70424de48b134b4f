import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.Timestamp;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.Callable;
import org.postgresql.util.PGInterval;
import org.postgresql.util.PGobject;

/** Uses PostgreSQL's JDBC driver on the URL that it is given. Each step prints its name, a tab, and its result or its error. */
public final class PgJdbcClient {
    /** After five runs the driver keeps a statement on the server, and asks for binary values. */
    private static final int RUNS = 8;

    private static Connection db;

    public static void main(String[] arguments) throws SQLException {
        db = DriverManager.getConnection(arguments[0], System.getenv("PGUSER"), System.getenv("PGPASSWORD"));
        DatabaseMetaData about = db.getMetaData();
        String[] kinds = {"TABLE", "VIEW"};
        step("valid", () -> db.isValid(0) + " " + db.getCatalog() + " " + db.getSchema());
        step("isolation", () -> db.getTransactionIsolation() == about.getDefaultTransactionIsolation());
        step("catalogs", () -> text(about.getCatalogs(), "TABLE_CAT"));
        step("schemas", () -> text(about.getSchemas(null, "pub%"), "TABLE_SCHEM"));
        step("tables", () -> text(about.getTables(null, "public", "%", kinds), "TABLE_NAME", "TABLE_TYPE", "REMARKS"));
        step("columns", () -> text(about.getColumns(null, "public", "price", "%"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE"));
        step("digits", () -> text(about.getColumns(null, "public", "price", "price"), "COLUMN_SIZE", "DECIMAL_DIGITS", "REMARKS"));
        step("keys", () -> text(about.getPrimaryKeys(null, "public", "price"), "COLUMN_NAME", "KEY_SEQ"));
        step("indexes", () -> text(about.getIndexInfo(null, "public", "price", true, true), "COLUMN_NAME"));
        step("row id", () -> text(about.getBestRowIdentifier(null, "public", "price", 0, true), "COLUMN_NAME"));
        step("foreign keys", () -> text(about.getImportedKeys(null, "public", "price")));
        step("functions", () -> text(about.getFunctions(null, "public", "%")) + text(about.getProcedures(null, "public", "%")));
        step("type names", () -> text(about.getTypeInfo(), "TYPE_NAME").contains("timestamptz"));
        step("keywords", () -> about.getSQLKeywords() != null && about.getMaxColumnNameLength() > 0);
        step("result", PgJdbcClient::describeResult);
        step("types", PgJdbcClient::types);
        step("interval", () -> repeat("SELECT ? + INTERVAL '1 day'", new PGInterval("2 days 3 hours")));
        step("filter", () -> repeat("SELECT sku FROM price WHERE price > ? AND sku <> ? LIMIT ?", BigDecimal.ONE, "nut", 5));
        step("as of", PgJdbcClient::asOf);
        step("batch", PgJdbcClient::batch);
        step("fetch", PgJdbcClient::fetch);
        step("rollback", PgJdbcClient::rollback);
        db.close();
    }

    private static void step(String name, Callable<Object> work) throws SQLException {
        try {
            System.out.println(name + "\t" + work.call());
        } catch (Exception error) {
            System.out.println(name + "\t" + error.toString().replace('\n', ' '));
        }
        db.setAutoCommit(true);
    }

    /** The named columns of every row, or else the first. */
    private static String text(ResultSet rows, String... columns) throws SQLException {
        List<String> lines = new ArrayList<>();
        while (rows.next()) {
            List<String> line = new ArrayList<>();
            for (String column : columns) {
                line.add(rows.getString(column));
            }
            lines.add(line.isEmpty() ? rows.getString(1) : String.join(" ", line));
        }
        return String.join(", ", lines);
    }

    private static PreparedStatement prepare(String sql, Object... values) throws SQLException {
        PreparedStatement statement = db.prepareStatement(sql);
        for (int place = 0; place < values.length; place++) {
            statement.setObject(place + 1, values[place]);
        }
        return statement;
    }

    /** The different answers of several runs, of which there should be one. */
    private static String repeat(String sql, Object... values) throws SQLException {
        Set<String> answers = new LinkedHashSet<>();
        PreparedStatement statement = prepare(sql, values);
        for (int run = 0; run < RUNS; run++) {
            answers.add(text(statement.executeQuery()));
        }
        return String.join(" or ", answers);
    }

    private static String describeResult() throws SQLException {
        ResultSetMetaData result = prepare("SELECT price FROM price").getMetaData();
        return result.getColumnTypeName(1) + " " + result.getPrecision(1) + " " + result.getScale(1);
    }

    /** The values that did not come back as they went in. */
    private static List<String> types() throws SQLException {
        PGobject json = new PGobject();
        json.setType("jsonb");
        json.setValue("[1]");
        Object[] sent = {
            true, 7, Long.MAX_VALUE, 1.5f, 0.1, new BigDecimal("-12.50"), "it's blå", new byte[] {0, -1},
            LocalDate.parse("2026-10-21"), LocalTime.parse("23:59:59.999999"), LocalDateTime.parse("1969-12-31T23:59:59.000001"),
            OffsetDateTime.parse("2026-10-25T00:30Z"), new UUID(-1, 5), json, new Integer[] {1, null}, new String[] {"a b", ""},
        };
        prepare("""
            CREATE TABLE every (a BOOLEAN, b INT, c BIGINT, d REAL, e DOUBLE, f DECIMAL(9,2), g VARCHAR, h VARBINARY,
                i DATE, j TIME, k TIMESTAMP, l TIMESTAMPTZ, m UUID, n JSON, o INT[], p VARCHAR[])""").execute();
        PreparedStatement insert = prepare("INSERT INTO every VALUES (?" + ", ?".repeat(sent.length - 1) + ")", sent);
        PreparedStatement select = prepare("SELECT * FROM every ORDER BY _commit DESC LIMIT 1");
        List<String> changed = new ArrayList<>();
        for (int run = 0; run < RUNS; run++) {
            insert.executeUpdate();
            ResultSet row = select.executeQuery();
            row.next();
            for (int place = 1; place <= sent.length; place++) {
                Object own = sent[place - 1];
                Object found = own instanceof Object[] ? row.getArray(place).getArray()
                    : own instanceof byte[] ? row.getBytes(place) : row.getObject(place, own.getClass());
                if (!Objects.deepEquals(own, found)) {
                    changed.add(own + " became " + found);
                }
            }
        }
        return changed;
    }

    /** A Timestamp goes out in the JVM's zone. */
    private static String asOf() throws SQLException {
        ResultSet first = prepare("SELECT min(_recorded_at) FROM prices").executeQuery();
        first.next();
        Timestamp then = first.getTimestamp(1);
        return String.join(" ",
            repeat("AS OF ? SELECT price FROM price WHERE sku = ?", then, "bolt"),
            repeat("SELECT price FROM price FOR SYSTEM_TIME AS OF ? WHERE sku = 'bolt'", first.getObject(1, OffsetDateTime.class)),
            repeat("SELECT count(*) FROM prices WHERE _recorded_at <= ?", then));
    }

    private static String batch() throws SQLException {
        prepare("CREATE TABLE numbers (n INT, word VARCHAR)").execute();
        PreparedStatement insert = prepare("INSERT INTO numbers VALUES (?, ?)");
        for (int number = 0; number < 100; number++) {
            insert.setInt(1, number);
            insert.setString(2, number % 2 == 0 ? "even" : null);
            insert.addBatch();
        }
        int written = Arrays.stream(insert.executeBatch()).sum();
        return written + " " + repeat("SELECT concat_ws(' ', sum(n), count(word), count(DISTINCT _commit)) FROM numbers");
    }

    /** The result is too large to be read whole. */
    private static long fetch() throws SQLException {
        db.setAutoCommit(false);
        long sum = 0;
        try (PreparedStatement select = prepare("SELECT value FROM generate_series(1, 1000000000000)")) {
            select.setFetchSize(30);
            ResultSet rows = select.executeQuery();
            for (int count = 0; count < 100 && rows.next(); count++) {
                sum += rows.getLong(1);
            }
        }
        db.commit();
        return sum;
    }

    private static String rollback() throws SQLException {
        db.setAutoCommit(false);
        prepare("INSERT INTO numbers (n) VALUES (?)", -1).executeUpdate();
        db.rollback();
        prepare("INSERT INTO numbers (n) VALUES (?)", -2).executeUpdate();
        db.commit();
        return repeat("SELECT n FROM numbers WHERE n < 0");
    }
}
