//! Reaches the plain values within lists, structs and maps, so that a rule for a column holds at any depth.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use asofdb_catalog::json::Misfit;
use asofdb_catalog::model::column::ColumnType;

pub(super) type Changed = Result<ArrayRef, Misfit>;

pub(super) fn unreadable(cause: ArrowError) -> Misfit {
    (0, format!("cannot be read: {cause}"))
}

/// The element of any kind of list.
pub(super) fn element(kind: &DataType) -> Option<&FieldRef> {
    match kind {
        DataType::List(element)
        | DataType::LargeList(element)
        | DataType::FixedSizeList(element, _)
        | DataType::ListView(element)
        | DataType::LargeListView(element) => Some(element),
        _ => None,
    }
}

fn retyped(field: &FieldRef, kind: &DataType) -> FieldRef {
    Arc::new(Field::new(field.name(), kind.clone(), field.is_nullable()))
}

/// `kind` with each of its plain types changed, in the order in which a file lists them.
pub(crate) fn change_types(kind: &DataType, change: &mut dyn FnMut(&DataType) -> DataType) -> DataType {
    if let Some(element) = element(kind) {
        return DataType::new_list(change_types(element.data_type(), change), true);
    }
    let mut within = |field: &FieldRef| retyped(field, &change_types(field.data_type(), change));
    match kind {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(within).collect()),
        DataType::Map(entry, is_sorted) => DataType::Map(within(entry), *is_sorted),
        plain => change(plain),
    }
}

/// `values` with each of its plain arrays changed, in the same order. `change` also gets the type that the array is
/// to have, unless `wanted` has no place for it.
pub(super) fn change_values(
    values: &ArrayRef,
    wanted: Option<&ColumnType>,
    change: &mut dyn FnMut(&ArrayRef, Option<&ColumnType>) -> Changed,
) -> Changed {
    let in_row = |offsets: &OffsetBuffer<i32>, (item, why): Misfit| {
        (offsets.partition_point(|offset| *offset as usize <= item).saturating_sub(1), why)
    };
    let field = |name: &str, values: &ArrayRef| Arc::new(Field::new(name, values.data_type().clone(), true));
    if let Some(element) = element(values.data_type()) {
        let lists = cast(values, &DataType::List(element.clone())).map_err(unreadable)?;
        let lists = lists.as_list::<i32>();
        let wanted = if let Some(ColumnType::List(element)) = wanted { Some(&element.kind) } else { None };
        let items = change_values(lists.values(), wanted, change).map_err(|bad| in_row(lists.offsets(), bad))?;
        let lists = ListArray::try_new(field("item", &items), lists.offsets().clone(), items, lists.nulls().cloned());
        return Ok(Arc::new(lists.map_err(unreadable)?));
    }
    if let Some(structs) = values.as_struct_opt().filter(|structs| structs.num_columns() > 0) {
        let columns = if let Some(ColumnType::Struct(columns)) = wanted { &columns[..] } else { &[] };
        let (mut fields, mut children) = (Vec::new(), Vec::new());
        for (own, child) in structs.fields().iter().zip(structs.columns()) {
            let wanted = columns.iter().find(|column| column.name == *own.name()).map(|column| &column.kind);
            let child = change_values(child, wanted, change)?;
            fields.push(field(own.name(), &child));
            children.push(child);
        }
        let structs = StructArray::try_new(fields.into(), children, structs.nulls().cloned());
        return Ok(Arc::new(structs.map_err(unreadable)?));
    }
    let Some(maps) = values.as_map_opt() else { return change(values, wanted) };
    let (key, value) = match wanted {
        Some(ColumnType::Map { key, value }) => (Some(&key.kind), Some(&value.kind)),
        _ => (None, None),
    };
    let keys = change_values(maps.keys(), key, change).map_err(|bad| in_row(maps.offsets(), bad))?;
    let items = change_values(maps.values(), value, change).map_err(|bad| in_row(maps.offsets(), bad))?;
    let pair = vec![Arc::new(Field::new("key", keys.data_type().clone(), false)), field("value", &items)];
    let entries = StructArray::try_new(pair.into(), vec![keys, items], None).map_err(unreadable)?;
    let entry = Arc::new(Field::new("key_value", entries.data_type().clone(), false));
    let maps = MapArray::try_new(entry, maps.offsets().clone(), entries, maps.nulls().cloned(), false);
    Ok(Arc::new(maps.map_err(unreadable)?))
}
