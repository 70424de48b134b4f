import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.ZoneOffset;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.stream.IntStream;
import org.apache.hadoop.hive.common.type.Date;
import org.apache.hadoop.hive.common.type.HiveDecimal;
import org.apache.hadoop.hive.common.type.Timestamp;
import org.apache.hadoop.hive.common.type.TimestampTZ;
import org.apache.hadoop.hive.serde2.ColumnProjectionUtils;
import org.apache.hadoop.hive.serde2.objectinspector.ListObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.MapObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.PrimitiveObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.StructObjectInspector;
import org.apache.hadoop.mapred.JobConf;
import org.apache.hadoop.mapred.Reporter;
import org.apache.paimon.hive.PaimonSerDe;
import org.apache.paimon.hive.mapred.PaimonInputFormat;

/** Paimon's input format and SerDe, called as Hive calls them for an external table that declares no columns. */
class Hive extends Shell {
    Hive(Map<String, String> settings) {}

    /** Takes a table's folder, and then the job's settings. */
    @Override
    Object run(String command, List<String> words) throws Exception {
        var job = new JobConf();
        settings(words.subList(1, words.size())).forEach(job::set);
        job.set("paimon.internal.location", words.get(0));
        job.set("mapreduce.input.fileinputformat.inputdir", words.get(0));
        var table = new Properties();
        table.put("location", words.get(0));
        var serde = new PaimonSerDe();
        serde.initialize(job, table);
        var type = (StructObjectInspector) serde.getObjectInspector();
        var names = type.getAllStructFieldRefs().stream().map(field -> field.getFieldName()).toList();
        ColumnProjectionUtils.appendReadColumns(job, IntStream.range(0, names.size()).boxed().toList(), names, List.of());

        var format = new PaimonInputFormat();
        var rows = new ArrayList<Object>();
        for (var split : format.getSplits(job, 1)) {
            try (var reader = format.getRecordReader(split, job, Reporter.NULL)) {
                for (var row = reader.createValue(); reader.next(null, row); ) {
                    rows.add(convert(serde.deserialize(row), type));
                }
            }
        }
        return rows;
    }

    static Object convert(Object value, ObjectInspector type) {
        if (value == null) return null;
        if (type instanceof StructObjectInspector struct) {
            var fields = struct.getAllStructFieldRefs().stream();
            return new Fields(fields.map(field -> convert(struct.getStructFieldData(value, field), field.getFieldObjectInspector())).toList());
        }
        if (type instanceof ListObjectInspector list) {
            return list.getList(value).stream().map(item -> convert(item, list.getListElementObjectInspector())).toList();
        }
        if (type instanceof MapObjectInspector map) {
            var entries = new HashMap<Object, Object>();
            map.getMap(value).forEach((key, item) ->
                    entries.put(convert(key, map.getMapKeyObjectInspector()), convert(item, map.getMapValueObjectInspector())));
            return entries;
        }
        return ((PrimitiveObjectInspector) type).getPrimitiveJavaObject(value);
    }

    @Override
    Object plain(Object value) {
        if (value instanceof HiveDecimal number) return number.bigDecimalValue();
        if (value instanceof Date day) return LocalDate.ofEpochDay(day.toEpochDay());
        if (value instanceof Timestamp time) return LocalDateTime.ofEpochSecond(time.toEpochSecond(), time.getNanos(), ZoneOffset.UTC);
        return value instanceof TimestampTZ time ? time.getZonedDateTime().toInstant() : value;
    }
}
