import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Time;
import java.util.Properties;
import java.util.Scanner;

/** Runs each line of its input on one connection. A line is a statement, and perhaps a tab, a type, a tab and a value. */
public final class JdbcClient {
    public static void main(String[] arguments) throws SQLException {
        Properties login = new Properties();
        login.put("token", System.getenv("ASOFDB_TOKEN"));
        login.put("useEncryption", "false");
        String url = System.getenv("ASOFDB_URL").replace("grpc://", "jdbc:arrow-flight-sql://");
        try (Connection db = DriverManager.getConnection(url, login); Scanner lines = new Scanner(System.in)) {
            while (lines.hasNextLine()) {
                String[] parts = lines.nextLine().split("\t");
                try (PreparedStatement statement = db.prepareStatement(parts[0])) {
                    if (parts.length > 1) {
                        statement.setObject(1, value(parts[1], parts[2]));
                    }
                    System.out.println(answer(statement));
                } catch (SQLException | RuntimeException refusal) {
                    System.out.println("refused");
                }
            }
        }
    }

    private static Object value(String type, String text) {
        return switch (type) {
            case "int" -> Integer.valueOf(text);
            case "long" -> Long.valueOf(text);
            case "double" -> Double.valueOf(text);
            case "decimal" -> new BigDecimal(text);
            case "time" -> Time.valueOf(text);
            default -> text;
        };
    }

    private static String answer(PreparedStatement statement) throws SQLException {
        if (statement.getMetaData().getColumnCount() == 0) {
            return "wrote " + statement.executeUpdate();
        }
        try (ResultSet rows = statement.executeQuery()) {
            return rows.next() ? rows.getString(1) : "no row";
        }
    }
}
