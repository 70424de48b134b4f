//! What types, operators and functions mean: PostgreSQL's answers, where DataFusion's differ. It knows no syntax.
//!
//! Each file names the upstream issue that would let it, or most of it, go.
//!
//! Each builder takes typed [`Value`]s, casts them as needed, and gives a typed one.

pub(crate) mod aggregates;
pub(crate) mod arithmetic;
mod calendar;
pub(crate) mod casts;
pub(crate) mod compare;
mod date_parts;
pub(crate) mod frames;
pub(crate) mod functions;
pub(crate) mod intervals;
pub(crate) mod json;
mod json_values;
pub(crate) mod kernel;
mod list_text;
mod lists;
pub(crate) mod logic;
mod maths;
mod number_formats;
pub(crate) mod once;
pub(crate) mod order;
pub(crate) mod patterns;
pub mod postgres;
mod regexes;
mod sorted;
pub(crate) mod sum;
mod time_formats;
mod time_text;
pub(crate) mod times;
pub mod types;
pub(crate) mod value;

use datafusion::logical_expr::ScalarUDF;

/// The functions that only a plan can name, and no query. A worker finds them by name.
pub(crate) fn kernels() -> impl Iterator<Item = ScalarUDF> {
    let all = [
        arithmetic::KERNELS,
        casts::KERNELS,
        date_parts::KERNELS,
        intervals::KERNELS,
        json::KERNELS,
        lists::KERNELS,
        logic::KERNELS,
        maths::KERNELS,
        number_formats::KERNELS,
        order::KERNELS,
        patterns::KERNELS,
        postgres::KERNELS,
        time_formats::KERNELS,
        times::KERNELS,
    ];
    all.into_iter().flatten().map(|kernel| kernel.function(arrow::datatypes::DataType::Null))
}
