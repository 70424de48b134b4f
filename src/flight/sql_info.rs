//! What the server says of itself and of its types.

use arrow::array::RecordBatch;
use arrow_flight::error::Result;
use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    CommandGetSqlInfo, CommandGetXdbcTypeInfo, Nullable, Searchable, SqlInfo, SqlSupportedTransaction, XdbcDataType,
};

pub(super) fn server_info(request: CommandGetSqlInfo) -> Result<RecordBatch> {
    let mut info = SqlInfoDataBuilder::new();
    info.append(SqlInfo::FlightSqlServerName, "asofdb");
    info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerReadOnly, false);
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    info.append(SqlInfo::SqlSearchStringEscape, "\\");
    request.into_builder(&info.build()?).build()
}

pub(super) fn type_info(request: CommandGetXdbcTypeInfo) -> Result<RecordBatch> {
    use XdbcDataType::*;
    let mut types = XdbcTypeInfoDataBuilder::new();
    for (name, data_type, column_size) in [
        ("BOOLEAN", XdbcBit, Some(1)),
        ("INTEGER", XdbcInteger, Some(10)),
        ("BIGINT", XdbcBigint, Some(19)),
        ("REAL", XdbcReal, Some(7)),
        ("DOUBLE", XdbcDouble, Some(15)),
        ("DECIMAL", XdbcDecimal, Some(38)),
        ("DATE", XdbcDate, Some(10)),
        ("TIME", XdbcTime, Some(15)),
        ("TIMESTAMP", XdbcTimestamp, Some(26)),
        ("TIMESTAMPTZ", XdbcTimestamp, Some(32)),
        ("VARCHAR", XdbcVarchar, None),
        ("VARBINARY", XdbcVarbinary, None),
    ] {
        let quote = matches!(data_type, XdbcVarchar | XdbcDate | XdbcTime | XdbcTimestamp).then(|| "'".to_owned());
        types.append(XdbcTypeInfo {
            type_name: name.to_owned(),
            data_type,
            sql_data_type: data_type,
            column_size,
            literal_prefix: quote.clone(),
            literal_suffix: quote,
            create_params: (data_type == XdbcDecimal).then(|| vec!["precision".to_owned(), "scale".to_owned()]),
            nullable: Nullable::NullabilityNullable,
            case_sensitive: data_type == XdbcVarchar,
            searchable: Searchable::Full,
            ..XdbcTypeInfo::default()
        });
    }
    request.into_builder(&types.build()?).build()
}
