import java.time.LocalDate;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.paimon.catalog.Catalog;
import org.apache.paimon.catalog.CatalogContext;
import org.apache.paimon.catalog.CatalogFactory;
import org.apache.paimon.catalog.Identifier;
import org.apache.paimon.data.DataGetters;
import org.apache.paimon.data.Decimal;
import org.apache.paimon.data.InternalArray;
import org.apache.paimon.data.InternalMap;
import org.apache.paimon.data.InternalRow;
import org.apache.paimon.data.Timestamp;
import org.apache.paimon.fs.Path;
import org.apache.paimon.predicate.PredicateBuilder;
import org.apache.paimon.table.Table;
import org.apache.paimon.types.ArrayType;
import org.apache.paimon.types.DataType;
import org.apache.paimon.types.MapType;
import org.apache.paimon.types.RowType;
import org.apache.paimon.utils.InternalRowUtils;
import org.apache.paimon.utils.TypeUtils;

/** Paimon's own reader. A table stays open as it was found, with the schema and the snapshots that Paimon caches. */
class Paimon extends Shell {
    final Map<String, Table> tables = new HashMap<>();

    Paimon(Map<String, String> settings) {}

    @Override
    Object run(String command, List<String> words) throws Exception {
        if (command.equals("open")) {
            Catalog catalog = CatalogFactory.createCatalog(CatalogContext.create(new Path(words.get(1))));
            Table table = catalog.getTable(Identifier.fromString(words.get(2)));
            tables.put(words.get(0), table);
            var comments = table.rowType().getFields().stream().map(field -> field.description()).toList();
            return new Fields(List.of(table.rowType().getFieldNames(), comments, table.comment().orElse("")));
        }
        Table table = tables.get(words.get(0));
        var settings = settings(words.subList(1, words.size()));
        String key = settings.remove("key");
        table = settings.isEmpty() ? table : table.copy(settings);
        var builder = table.newReadBuilder();
        var type = table.rowType();
        if (key != null) {
            // From this the reader works out the one bucket to look in.
            builder.withFilter(new PredicateBuilder(type).equal(0, TypeUtils.castFromString(key, type.getTypeAt(0))));
        }
        var rows = new ArrayList<Object>();
        builder.newRead().executeFilter().createReader(builder.newScan().plan()).forEachRemaining(row -> rows.add(convert(row, type)));
        return rows;
    }

    static Object at(DataGetters values, int place, DataType type) {
        return values.isNullAt(place) ? null : convert(InternalRowUtils.get(values, place, type), type);
    }

    static List<Object> items(InternalArray array, DataType type) {
        return IntStream.range(0, array.size()).mapToObj(place -> at(array, place, type)).toList();
    }

    static Object convert(Object value, DataType type) {
        if (type instanceof RowType fields) {
            var places = IntStream.range(0, fields.getFieldCount());
            return new Fields(places.mapToObj(place -> at((InternalRow) value, place, fields.getTypeAt(place))).toList());
        }
        if (type instanceof MapType entry) {
            var keys = items(((InternalMap) value).keyArray(), entry.getKeyType());
            var values = items(((InternalMap) value).valueArray(), entry.getValueType());
            var map = new HashMap<Object, Object>();
            IntStream.range(0, keys.size()).forEach(place -> map.put(keys.get(place), values.get(place)));
            return map;
        }
        return switch (type.getTypeRoot()) {
            case ARRAY -> items((InternalArray) value, ((ArrayType) type).getElementType());
            case VARCHAR -> value.toString();
            case DECIMAL -> ((Decimal) value).toBigDecimal();
            case DATE -> LocalDate.ofEpochDay((Integer) value);
            case TIMESTAMP_WITHOUT_TIME_ZONE -> ((Timestamp) value).toLocalDateTime();
            case TIMESTAMP_WITH_LOCAL_TIME_ZONE -> ((Timestamp) value).toInstant();
            default -> value;
        };
    }

    @Override
    Object plain(Object value) {
        return value;
    }
}
