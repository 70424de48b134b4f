import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.Schema;
import org.apache.flink.table.api.Table;
import org.apache.flink.table.api.TableDescriptor;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;

/**
 * Flink SQL in streaming mode, for flink.py. Each job gets a mini-cluster of its own in this process.
 *
 * <p>The arguments are settings, as KEY=VALUE. Each line of input is a command, with tabs between its parts, and is
 * answered by one line.
 */
public class FlinkSql {
    public static void main(String[] arguments) {
        try {
            serve(open(arguments));
        } catch (Throwable error) {
            // Flink's threads would keep the process alive.
            error.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    static TableEnvironment open(String[] settings) {
        var configuration = new Configuration();
        for (String setting : settings) {
            String[] parts = setting.split("=", 2);
            configuration.setString(parts[0], parts[1]);
        }
        return TableEnvironment.create(
                EnvironmentSettings.newInstance().inStreamingMode().withConfiguration(configuration).build());
    }

    static void serve(TableEnvironment tables) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            String[] parts = line.split("\t");
            Object answer = switch (parts[0]) {
                case "define" -> tables.executeSql(parts[1]).getResultKind();
                case "time" -> time(tables.sqlQuery(parts[1]));
                case "insert" -> milliseconds(tables.executeSql(parts[1]));
                case "save" -> save(tables.sqlQuery(parts[1]), Path.of(parts[2]));
                default -> throw new IllegalArgumentException("no such command: " + parts[0]);
            };
            System.out.println(answer);
        }
    }

    /** Waits for the job, and times it by Flink's own clock, which leaves out planning and starting the cluster. */
    static long milliseconds(TableResult job) throws Exception {
        return job.getJobClient().orElseThrow().getJobExecutionResult().get().getNetRuntime();
    }

    static long time(Table query) throws Exception {
        Schema columns = Schema.newBuilder().fromRowDataType(query.getResolvedSchema().toSinkRowDataType()).build();
        var sink = TableDescriptor.forConnector("blackhole").schema(columns).build();
        return milliseconds(query.executeInsert(sink));
    }

    /** Applies the query's changes in turn, and writes the rows that are left as CSV. No value may need quotes. */
    static int save(Table query, Path file) throws Exception {
        Map<String, Integer> copies = new HashMap<>();
        try (var changes = query.execute().collect()) {
            while (changes.hasNext()) {
                Row row = changes.next();
                int weight = row.getKind() == RowKind.INSERT || row.getKind() == RowKind.UPDATE_AFTER ? 1 : -1;
                copies.merge(csv(row), weight, (before, more) -> before + more == 0 ? null : before + more);
            }
        }
        try (var output = Files.newBufferedWriter(file)) {
            output.write(String.join(",", query.getResolvedSchema().getColumnNames()) + "\n");
            for (var entry : copies.entrySet()) {
                if (entry.getValue() < 0) {
                    throw new IllegalStateException("a row was taken back that was never given: " + entry.getKey());
                }
                output.write((entry.getKey() + "\n").repeat(entry.getValue()));
            }
        }
        return copies.size();
    }

    static String csv(Row row) {
        var line = new StringJoiner(",");
        for (int place = 0; place < row.getArity(); place++) {
            line.add(String.valueOf(row.getField(place)));
        }
        return line.toString();
    }
}
