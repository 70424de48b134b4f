//! What the server says of itself and of its types.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow_flight::error::Result;
use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    CommandGetSqlInfo, CommandGetXdbcTypeInfo, Nullable, Searchable, SqlInfo, SqlSupportedTransaction, XdbcDataType,
};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::Principal;

const NAME_BYTES_MAX: i64 = 255;
const KEYWORDS: [&str; 7] = ["AGENT", "ILIKE", "LIMIT", "PERSON", "REGISTER", "SUBSCRIBE", "VERSION"];
const NUMERIC_FUNCTIONS: &str =
    "ABS ACOS ASIN ATAN ATAN2 CEIL COS COT DEGREES EXP FLOOR LN LOG LOG10 PI POWER RADIANS ROUND SIN SQRT TAN TRUNC";
const STRING_FUNCTIONS: &str =
    "ASCII CHAR_LENGTH CHR CONCAT LEFT LENGTH LOWER LPAD LTRIM REPEAT REPLACE RIGHT RPAD RTRIM SUBSTR UPPER";
const SYSTEM_FUNCTIONS: &str = "COALESCE CURRENT_COMMIT IFNULL NULLIF";
const DATETIME_FUNCTIONS: &str =
    "CURRENT_DATE CURRENT_TIME DATE_BIN DATE_PART DATE_TRUNC NOW TO_CHAR TO_DATE TO_TIMESTAMP";

/// The JDBC driver throws on a key that is missing, on one that it does not know, and on a value
/// of another type than it expects. So this is exactly its list.
pub(super) fn server_info(
    request: CommandGetSqlInfo,
    principal: &Principal,
    allowance: &Allowance,
) -> Result<RecordBatch> {
    use SqlInfo::*;
    let mut info = SqlInfoDataBuilder::new();
    for (key, text) in [
        (FlightSqlServerName, "asofdb"),
        (FlightSqlServerVersion, env!("CARGO_PKG_VERSION")),
        (FlightSqlServerArrowVersion, arrow::ARROW_VERSION),
        (SqlIdentifierQuoteChar, "\""),
        (SqlSearchStringEscape, "\\"),
        (SqlExtraNameCharacters, ""),
        (SqlSchemaTerm, "schema"),
        (SqlProcedureTerm, "procedure"),
        (SqlCatalogTerm, "catalog"),
    ] {
        info.append(key, text);
    }
    for key in [
        SqlSupportsColumnAliasing,
        SqlNullPlusNullIsNull,
        SqlSupportsTableCorrelationNames,
        SqlSupportsExpressionsInOrderBy,
        SqlSupportsOrderByUnrelated,
        SqlSupportsNonNullableColumns,
        SqlCatalogAtStart,
        SqlCorrelatedSubqueriesSupported,
        SqlBatchUpdatesSupported,
    ] {
        info.append(key, true);
    }
    for key in [
        SqlSupportsDifferentTableCorrelationNames,
        SqlSupportsLikeEscapeClause,
        SqlSupportsIntegrityEnhancementFacility,
        SqlSelectForUpdateSupported,
        SqlStoredProceduresSupported,
        SqlMaxRowSizeIncludesBlobs,
        SqlTransactionsSupported,
        SqlDataDefinitionCausesTransactionCommit,
        SqlDataDefinitionsInTransactionsIgnored,
        SqlSavepointsSupported,
        SqlNamedParametersSupported,
        SqlLocatorsUpdateCopy,
        SqlStoredFunctionsUsingCallSyntaxSupported,
    ] {
        info.append(key, false);
    }
    info.append(FlightSqlServerReadOnly, principal.is_agent());
    info.append(SqlKeywords, &KEYWORDS[..]);
    for (key, names) in [
        (SqlNumericFunctions, NUMERIC_FUNCTIONS),
        (SqlStringFunctions, STRING_FUNCTIONS),
        (SqlSystemFunctions, SYSTEM_FUNCTIONS),
        (SqlDatetimeFunctions, DATETIME_FUNCTIONS),
    ] {
        info.append(key, names.split(' ').map(str::to_owned).collect::<Vec<_>>());
    }
    info.append(SqlSupportsConvert, BTreeMap::<i32, Vec<i32>>::new());
    // Sets of bits, numbered as in the enums of FlightSql.proto.
    for (key, bits) in [
        (FlightSqlServerTransaction, SqlSupportedTransaction::Transaction as i32),
        (SqlSupportedGroupBy, 0b11),
        (SqlSupportedGrammar, 0b1),
        (SqlAnsi92SupportedLevel, 0b1),
        (SqlOuterJoinsSupportLevel, 0b110),
        (SqlSchemasSupportedActions, 0b101),
        (SqlCatalogsSupportedActions, 0b101),
        (SqlSupportedPositionedCommands, 0),
        (SqlSupportedSubqueries, 0b111),
        (SqlSupportedUnions, 0b11),
        (SqlSupportedTransactionsIsolationLevels, 0b1),
        (SqlSupportedResultSetTypes, 0b10),
    ] {
        info.append(key, bits);
    }
    // 0 means that there is no limit. JDBC reads each as a Java int.
    let within_int = |count: usize| count.min(i32::MAX as usize) as i64;
    for key in (SqlMaxBinaryLiteralLength as i32..=SqlDefaultTransactionIsolation as i32)
        .filter_map(|key| SqlInfo::try_from(key).ok())
    {
        let number = match key {
            SqlMaxRowSizeIncludesBlobs => continue,
            SqlDbSchemaNameLength | SqlMaxTableNameLength | SqlMaxUsernameLength => NAME_BYTES_MAX,
            SqlMaxConnections => within_int(allowance.connections),
            SqlMaxStatementLength => within_int(allowance.statement_bytes),
            SqlMaxStatements => within_int(allowance.handles),
            SqlMaxTablesInSelect => within_int(allowance.statement_tables),
            _ => 0,
        };
        info.append(key, number);
    }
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
        ("JSON", XdbcVarchar, None),
        ("UUID", XdbcVarchar, Some(36)),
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
