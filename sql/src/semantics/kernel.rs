//! Our own scalar functions. Each is a name and a closure over arrays; its caller has settled the types.
//!
//! Upstream: apache/datafusion#12635 (a short way to write a function).

use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BinaryViewArray, BooleanArray, Datum, ListBuilder, PrimitiveArray, Scalar,
    StringViewArray, StringViewBuilder, make_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Float64Type, Int32Type, Int64Type,
    IntervalMonthDayNano, IntervalMonthDayNanoType, i256,
};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};

use super::types::DIGITS_MAX;
use super::value::Value;

/// On which values an expression can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Risk {
    None,
    /// Only where the result is too large for its type.
    Overflow,
    /// On ordinary ones, as a division does on zero.
    Values,
}

pub(crate) fn risk(expr: &Expr) -> Risk {
    let mut worst = Risk::None;
    let _ = expr.apply(|expr| {
        worst = worst.max(match expr {
            Expr::ScalarFunction(call) => call.func.inner().downcast_ref().map_or(Risk::Values, Function::risk),
            Expr::BinaryExpr(BinaryExpr { op: Operator::Divide | Operator::Modulo, .. }) => Risk::Values,
            Expr::BinaryExpr(BinaryExpr { op: Operator::RegexMatch | Operator::RegexIMatch, .. }) => Risk::Values,
            Expr::Cast(cast) if matches!(cast.field.data_type(), DataType::Decimal128(DIGITS_MAX, _)) => Risk::Overflow,
            _ => Risk::None,
        });
        Ok(TreeNodeRecursion::Continue)
    });
    worst
}

#[derive(Debug)]
pub(super) struct Kernel {
    name: &'static str,
    risk: Risk,
    /// It gives NULL only for a NULL argument.
    keeps_not_null: bool,
    run: fn(&Call) -> Result<ArrayRef>,
}

impl Kernel {
    pub(super) const fn new(name: &'static str, risk: Risk, run: fn(&Call) -> Result<ArrayRef>) -> Self {
        Self { name, risk, keeps_not_null: true, run }
    }

    pub(super) const fn giving_nulls(self) -> Self {
        Self { keeps_not_null: false, ..self }
    }

    pub(super) fn function(&'static self, gives: DataType) -> ScalarUDF {
        Function { kernel: self, gives }.into()
    }

    pub(super) fn call(&'static self, arguments: impl IntoIterator<Item = Value>, gives: DataType) -> Value {
        let arguments = arguments.into_iter().map(|argument| argument.expr).collect();
        Value::new(self.function(gives.clone()).call(arguments), gives)
    }
}

#[derive(Debug)]
struct Function {
    kernel: &'static Kernel,
    gives: DataType,
}

impl Function {
    fn risk(&self) -> Risk {
        self.kernel.risk
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        (self.kernel.name, &self.gives) == (other.kernel.name, &other.gives)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.kernel.name, &self.gives).hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.kernel.name
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| Signature::variadic_any(Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.gives.clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> datafusion::error::Result<FieldRef> {
        let is_nullable = !self.kernel.keeps_not_null || args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), self.gives.clone(), is_nullable)))
    }

    /// On a worker, only the call knows the type to give.
    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let is_constant = args.args.iter().all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let values = args.args.iter().map(|value| match value {
            ColumnarValue::Array(values) => Ok(values.clone()),
            ColumnarValue::Scalar(value) => value.to_array(),
        });
        let rows = if is_constant { 1 } else { args.number_rows };
        let call = Call { values: values.collect::<Result<_, _>>()?, rows, gives: args.return_type() };
        if args.number_rows == 0 {
            return Ok(ColumnarValue::Array(arrow::array::new_empty_array(call.gives)));
        }
        let result = (self.kernel.run)(&call)?;
        Ok(match is_constant {
            true => ColumnarValue::Scalar(ScalarValue::try_from_array(&result, 0)?),
            false => ColumnarValue::Array(result),
        })
    }
}

/// The arguments of one call. A constant has one value for all the rows.
pub(super) struct Call<'a> {
    pub values: Vec<ArrayRef>,
    pub rows: usize,
    pub gives: &'a DataType,
}

impl Call<'_> {
    pub(super) fn kind(&self, place: usize) -> &DataType {
        self.values[place].data_type()
    }

    pub(super) fn datum(&self, place: usize) -> Box<dyn Datum> {
        match self.values[place].clone() {
            values if values.len() == self.rows => Box::new(values),
            value => Box::new(Scalar::new(value)),
        }
    }

    /// Reads one argument by row.
    pub(super) fn argument<'a, A: Input<'a>>(&'a self, place: usize) -> Result<impl Fn(usize) -> Option<A> + 'a> {
        let values = &self.values[place];
        let unfit = || Error::internal(format!("A function was given {}.", values.data_type()));
        let (reader, nulls) = (A::reader(values).ok_or_else(unfit)?, values.logical_nulls());
        let stride = usize::from(values.len() == self.rows);
        let is_valid = move |row| nulls.as_ref().is_none_or(|nulls: &NullBuffer| nulls.is_valid(row));
        Ok(move |row| is_valid(row * stride).then(|| A::read(&reader, row * stride)))
    }

    pub(super) fn each_row<R: Output>(&self, each: impl FnMut(usize) -> Result<Option<R>>) -> Result<ArrayRef> {
        R::array((0..self.rows).map(each), self.gives)
    }

    /// The three maps give NULL for a row with any NULL argument.
    pub(super) fn map1<'a, A: Input<'a>, R: Output>(
        &'a self,
        mut each: impl FnMut(A) -> Result<R>,
    ) -> Result<ArrayRef> {
        let a = self.argument(0)?;
        self.each_row(|row| a(row).map(&mut each).transpose())
    }

    pub(super) fn map2<'a, A: Input<'a>, B: Input<'a>, R: Output>(
        &'a self,
        mut each: impl FnMut(A, B) -> Result<R>,
    ) -> Result<ArrayRef> {
        let (a, b) = (self.argument(0)?, self.argument(1)?);
        self.each_row(|row| a(row).zip(b(row)).map(|(a, b)| each(a, b)).transpose())
    }

    pub(super) fn map3<'a, A: Input<'a>, B: Input<'a>, C: Input<'a>, R: Output>(
        &'a self,
        mut each: impl FnMut(A, B, C) -> Result<R>,
    ) -> Result<ArrayRef> {
        let (a, b, c) = (self.argument(0)?, self.argument(1)?, self.argument(2)?);
        self.each_row(|row| a(row).zip(b(row)).zip(c(row)).map(|((a, b), c)| each(a, b, c)).transpose())
    }
}

/// A value as it is stored: a date is an `i32`, a time or timestamp an `i64`, and a decimal an unscaled `i128`.
pub(super) trait Input<'a>: Sized + 'a {
    type Reader: 'a;

    fn reader(values: &'a ArrayRef) -> Option<Self::Reader>;

    fn read(reader: &Self::Reader, row: usize) -> Self;
}

pub(super) trait Output: Sized {
    fn array(values: impl Iterator<Item = Result<Option<Self>>>, kind: &DataType) -> Result<ArrayRef>;
}

fn primitives<T: ArrowPrimitiveType>(
    values: impl Iterator<Item = Result<Option<T::Native>>>,
    kind: &DataType,
) -> Result<ArrayRef> {
    let mut builder = PrimitiveArray::<T>::builder(values.size_hint().0);
    for value in values {
        builder.append_option(value?);
    }
    Ok(make_array(builder.finish().into_data().into_builder().data_type(kind.clone()).build()?))
}

macro_rules! stored_as {
    ($($native:ty: $arrow:ty),*) => {$(
        impl<'a> Input<'a> for $native {
            type Reader = ScalarBuffer<$native>;

            fn reader(values: &ArrayRef) -> Option<Self::Reader> {
                let data = (values.data_type().primitive_width()? == size_of::<$native>()).then(|| values.to_data())?;
                Some(ScalarBuffer::new(data.buffers().first()?.clone(), data.offset(), data.len()))
            }

            fn read(reader: &Self::Reader, row: usize) -> Self {
                reader[row]
            }
        }

        impl Output for $native {
            fn array(values: impl Iterator<Item = Result<Option<Self>>>, kind: &DataType) -> Result<ArrayRef> {
                primitives::<$arrow>(values, kind)
            }
        }
    )*};
}

stored_as!(i32: Int32Type, i64: Int64Type, f64: Float64Type, i128: Decimal128Type, i256: Decimal256Type);
stored_as!(IntervalMonthDayNano: IntervalMonthDayNanoType);

impl<'a> Input<'a> for &'a str {
    type Reader = &'a StringViewArray;

    fn reader(values: &'a ArrayRef) -> Option<Self::Reader> {
        values.as_string_view_opt()
    }

    fn read(reader: &Self::Reader, row: usize) -> Self {
        reader.value(row)
    }
}

/// The text of a `JSON`.
#[derive(Clone, Copy)]
pub(super) struct Document<'a>(pub &'a [u8]);

impl<'a> Input<'a> for Document<'a> {
    type Reader = &'a BinaryViewArray;

    fn reader(values: &'a ArrayRef) -> Option<Self::Reader> {
        values.as_binary_view_opt()
    }

    fn read(reader: &Self::Reader, row: usize) -> Self {
        Self(reader.value(row))
    }
}

impl Output for Vec<u8> {
    fn array(values: impl Iterator<Item = Result<Option<Self>>>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(values.collect::<Result<BinaryArray>>()?))
    }
}

impl Output for Vec<Option<String>> {
    fn array(values: impl Iterator<Item = Result<Option<Self>>>, kind: &DataType) -> Result<ArrayRef> {
        let mut lists = ListBuilder::new(StringViewBuilder::new());
        for list in values {
            lists.append_option(list?);
        }
        Ok(cast(&lists.finish(), kind)?)
    }
}

impl Input<'_> for bool {
    type Reader = BooleanBuffer;

    fn reader(values: &ArrayRef) -> Option<Self::Reader> {
        values.as_boolean_opt().map(|values| values.values().clone())
    }

    fn read(reader: &Self::Reader, row: usize) -> Self {
        reader.value(row)
    }
}

impl Output for String {
    fn array(values: impl Iterator<Item = Result<Option<Self>>>, kind: &DataType) -> Result<ArrayRef> {
        Ok(cast(&values.collect::<Result<StringViewArray>>()?, kind)?)
    }
}

impl Output for bool {
    fn array(values: impl Iterator<Item = Result<Option<Self>>>, _: &DataType) -> Result<ArrayRef> {
        Ok(Arc::new(values.collect::<Result<BooleanArray>>()?))
    }
}
