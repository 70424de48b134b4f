import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;
import org.apache.flink.util.CloseableIterator;

class Flink extends Shell {
    final TableEnvironment batch;
    final TableEnvironment streaming;
    final Map<String, CloseableIterator<Row>> streams = new HashMap<>();
    final ExecutorService waiting = Executors.newCachedThreadPool();

    Flink(Map<String, String> settings) {
        batch = open(EnvironmentSettings.newInstance().inBatchMode(), settings);
        streaming = open(EnvironmentSettings.newInstance().inStreamingMode(), settings);
        // Paimon notes how far a consumer has come at each checkpoint.
        streaming.getConfig().set("execution.checkpointing.interval", "200 ms");
    }

    static TableEnvironment open(EnvironmentSettings.Builder mode, Map<String, String> settings) {
        return TableEnvironment.create(mode.withConfiguration(Configuration.fromMap(settings)).build());
    }

    @Override
    Object run(String command, List<String> words) throws Exception {
        var rows = new ArrayList<Object>();
        switch (command) {
            case "define" -> List.of(batch, streaming).forEach(tables -> tables.executeSql(words.get(0)));
            case "sql" -> {
                try (var found = batch.executeSql(words.get(0)).collect()) {
                    found.forEachRemaining(rows::add);
                }
            }
            case "open" -> streams.put(words.get(0), streaming.executeSql(words.get(1)).collect());
            case "take" -> {
                while (rows.size() < Integer.parseInt(words.get(1))) {
                    // A silent stream fails its test, where it would else hang it.
                    Row row = waiting.submit(streams.get(words.get(0))::next).get(60, TimeUnit.SECONDS);
                    rows.add(new Fields(List.of(row.getKind().shortString(), row)));
                }
            }
            case "close" -> streams.remove(words.get(0)).close();
            default -> throw new IllegalArgumentException(command);
        }
        return rows;
    }

    @Override
    Object plain(Object value) {
        return value instanceof Row row ? new Fields(IntStream.range(0, row.getArity()).mapToObj(row::getField).toList()) : value;
    }
}
