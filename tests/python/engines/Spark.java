import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import scala.collection.JavaConverters;

class Spark extends Shell {
    final SparkSession spark;

    Spark(Map<String, String> settings) {
        var builder = SparkSession.builder();
        settings.forEach(builder::config);
        spark = builder.getOrCreate();
    }

    @Override
    Object run(String command, List<String> words) throws Exception {
        return switch (command) {
            case "sql" -> spark.sql(words.get(0)).collectAsList();
            case "view" -> view(words.get(0), words.get(1), words.get(2), settings(words.subList(3, words.size())));
            case "stream" -> stream(words.get(0), words.get(1), words.get(2), settings(words.subList(3, words.size())));
            default -> throw new IllegalArgumentException(command);
        };
    }

    Object view(String name, String format, String source, Map<String, String> options) {
        spark.read().format(format).options(options).load(source).createOrReplaceTempView(name);
        return null;
    }

    /** Goes on from a checkpoint until it has caught up, and gives the rows that came. */
    Object stream(String checkpoint, String format, String source, Map<String, String> options) throws Exception {
        var rows = new ArrayList<Row>();
        VoidFunction2<Dataset<Row>, Long> gather = (batch, number) -> rows.addAll(batch.collectAsList());
        var changes = spark.readStream().format(format).options(options).load(source);
        var query = changes.writeStream().option("checkpointLocation", checkpoint).foreachBatch(gather).start();
        try {
            query.processAllAvailable();
        } finally {
            query.stop();
        }
        return rows;
    }

    @Override
    Object plain(Object value) {
        if (value instanceof Row row) return new Fields(JavaConverters.seqAsJavaList(row.toSeq()));
        if (value instanceof scala.collection.Map<?, ?> map) return JavaConverters.mapAsJavaMap(map);
        return value instanceof scala.collection.Seq<?> items ? JavaConverters.seqAsJavaList(items) : value;
    }
}
