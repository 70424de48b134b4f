import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.math.BigDecimal;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.util.Arrays;
import java.util.Collection;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/**
 * Drives one engine for the tests. Each line of input is a command, as URL-encoded words with tabs between them. It is
 * answered by one line of JSON, in which a value that JSON lacks is an object that names its type.
 */
abstract class Shell {
    /** A row, or a value of a struct. */
    record Fields(List<?> values) {}

    abstract Object run(String command, List<String> words) throws Exception;

    /** Turns one of the engine's own values into a collection, a map, Fields or a type of the JDK. */
    abstract Object plain(Object value);

    /** Takes the name of a subclass, and then its settings as KEY=VALUE. */
    public static void main(String[] arguments) {
        PrintStream answers = System.out;
        System.setOut(System.err);
        try {
            var settings = settings(Arrays.asList(arguments).subList(1, arguments.length));
            ((Shell) Class.forName(arguments[0]).getDeclaredConstructor(Map.class).newInstance(settings)).serve(answers);
        } catch (Throwable error) {
            error.printStackTrace();
        }
        // The engine's threads would keep the process alive.
        Runtime.getRuntime().halt(0);
    }

    static Map<String, String> settings(List<String> words) {
        var settings = new HashMap<String, String>();
        words.stream().map(word -> word.split("=", 2)).forEach(pair -> settings.put(pair[0], pair[1]));
        return settings;
    }

    void serve(PrintStream answers) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var words = Arrays.stream(line.split("\t")).map(word -> URLDecoder.decode(word, StandardCharsets.UTF_8)).toList();
            try {
                answers.println(json(run(words.get(0), words.subList(1, words.size()))));
            } catch (Throwable error) {
                error.printStackTrace();
                var causes = new StringBuilder();
                for (Throwable cause = error; cause != null; cause = cause.getCause()) {
                    causes.append(cause).append('\n');
                }
                answers.println(typed("error", causes.toString()));
            }
        }
    }

    String typed(String type, Object value) {
        return "{\"" + type + "\":" + json(value) + "}";
    }

    String json(Object given) {
        Object value = given == null ? null : plain(given);
        if (value instanceof BigDecimal number) return typed("decimal", number.toPlainString());
        if (value instanceof Float number) return String.valueOf(number.doubleValue());
        if (value == null || value instanceof Number || value instanceof Boolean) return String.valueOf(value);
        if (value instanceof byte[] bytes) return typed("bytes", HexFormat.of().formatHex(bytes));
        if (value instanceof LocalDate) return typed("date", value.toString());
        if (value instanceof Instant || value instanceof LocalDateTime) return typed("timestamp", value.toString());
        if (value instanceof Fields fields) return typed("fields", fields.values());
        if (value instanceof Object[] items) return json(Arrays.asList(items));
        if (value instanceof Map<?, ?> map) {
            return typed("map", map.entrySet().stream().map(entry -> Arrays.asList(entry.getKey(), entry.getValue())).toList());
        }
        if (value instanceof Collection<?> items) {
            return items.stream().map(this::json).collect(Collectors.joining(",", "[", "]"));
        }
        return value.toString().chars().mapToObj(unit -> String.format("\\u%04x", unit)).collect(Collectors.joining("", "\"", "\""));
    }
}
