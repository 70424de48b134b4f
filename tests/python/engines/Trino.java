import io.trino.plugin.iceberg.IcebergPlugin;
import io.trino.spi.type.TimeZoneKey;
import io.trino.spi.type.Type;
import io.trino.testing.StandaloneQueryRunner;
import io.trino.testing.TestingSession;
import java.math.BigDecimal;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** Trino's own server for tests, which is the whole engine in one process, on loopback. */
class Trino extends Shell {
    final StandaloneQueryRunner trino;

    Trino(Map<String, String> settings) {
        var session = TestingSession.testSessionBuilder().setTimeZoneKey(TimeZoneKey.UTC_KEY).build();
        trino = new StandaloneQueryRunner(session);
        trino.installPlugin(new IcebergPlugin());
    }

    @Override
    Object run(String command, List<String> words) {
        if (command.equals("catalog")) {
            trino.createCatalog(words.get(0), "iceberg", settings(words.subList(1, words.size())));
            return null;
        }
        var result = trino.execute(words.get(0));
        return result.getMaterializedRows().stream().map(row -> fields(row.getFields(), result.getTypes())).toList();
    }

    static Fields fields(List<?> values, List<Type> types) {
        return new Fields(IntStream.range(0, values.size()).mapToObj(place -> convert(values.get(place), types.get(place))).toList());
    }

    /** From the form in which Trino sends a value to its clients. */
    static Object convert(Object value, Type type) {
        var inner = type.getTypeParameters();
        return value == null ? null : switch (type.getBaseName()) {
            case "row" -> fields((List<?>) value, inner);
            case "array" -> ((List<?>) value).stream().map(item -> convert(item, inner.get(0))).toList();
            case "decimal" -> new BigDecimal(value.toString());
            case "varbinary" -> Base64.getDecoder().decode(value.toString());
            case "date" -> LocalDate.parse(value.toString());
            case "timestamp" -> LocalDateTime.parse(value.toString().replace(' ', 'T'));
            case "timestamp with time zone" -> Instant.parse(value.toString().replace(" UTC", "Z").replace(' ', 'T'));
            default -> value;
        };
    }

    @Override
    Object plain(Object value) {
        return value;
    }
}
