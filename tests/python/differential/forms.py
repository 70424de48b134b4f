"""Templates of expressions, one on each line, by the type that they give.

$INT is any expression of that type, @INT a column or a literal, and #INT a literal. Each mention of $INT1 is the same
expression. $T is of the type wanted, $ANY of one other type, and other names are in `values.WORDS`.

A decimal's scale, the sign of a zero and the fields of an interval must not show where either of two equal values may
have been kept. Nor may a form fail on some values: whether it is evaluated on them is the planner's choice.
"""

from differential.value_types import Type


def forms(**by_type: str) -> dict[Type, list[str]]:
    return {Type[name]: lines(text) for name, text in by_type.items()}


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


OF_ANY_TYPE = lines("""
    CASE WHEN $BOOL THEN $T ELSE $T END
    CASE WHEN $BOOL THEN $T END
    CASE WHEN $BOOL THEN $T WHEN $BOOL THEN NULL ELSE $T END
    CASE $ANY WHEN @ANY THEN $T WHEN @ANY THEN $T END
    coalesce($T, $T)
    coalesce($T, NULL, $T)
    nullif($T, $T)
    greatest($T, $T)
    least($T, $T, @T)""")

LOGIC = lines("""
    ($ANY $COMPARED $ANY)
    ($ANY $COMPARED $ANY)
    ($ANY $COMPARED @ANY)
    ($ANY $COMPARED @ANY)
    ($ANY IS $NOT NULL)
    ($ANY IS $NOT DISTINCT FROM $ANY)
    ($ANY $NOT BETWEEN @ANY AND @ANY)
    ($ANY $NOT IN (@ANY, @ANY))
    ($ANY $NOT IN (#ANY, #ANY, #ANY, #ANY))
    ($ANY $NOT IN (#ANY, NULL, #ANY))
    ($BOOL AND $BOOL)
    ($BOOL OR $BOOL)
    ($BOOL OR $BOOL)
    (NOT $BOOL)
    ($BOOL IS $NOT $TRUTH)""")

SCALARS = forms(
    BOOL="""
        ($BOOL1 OR NOT $BOOL1)
        (($BOOL1 AND $BOOL) OR ($BOOL1 AND $BOOL))
        ($ANY1 $COMPARED $ANY1)
        ($ANY $COMPARED NULL)
        (@ANY1 $COMPARED #ANY AND @ANY1 $COMPARED #ANY)
        (@ANY1 = #ANY OR @ANY1 = #ANY OR @ANY1 IS NULL)
        (@ANY1 $NOT IN (#ANY, #ANY, #ANY, #ANY) OR @ANY1 $NOT IN (#ANY, #ANY, #ANY, #ANY))
        (@ANY1 $NOT IN (#ANY, #ANY, #ANY, #ANY) AND @ANY1 $NOT IN (#ANY, #ANY, #ANY, #ANY))
        ($ANY $NOT BETWEEN SYMMETRIC @ANY AND @ANY)
        ($ANY $COMPARED ANY (ARRAY[#ANY, #ANY]))
        ($ANY $COMPARED ALL (ARRAY[#ANY, #ANY]))
        ((@INT, @ANY) $COMPARED (@INT, @ANY))
        ((@INT, @ANY) $NOT IN ((#INT, #ANY), (#INT, #ANY)))
        ((@INT, @ANY) IS $NOT DISTINCT FROM (@INT, @ANY))
        (@ANY IS $NOT DISTINCT FROM @ANY AND @BOOL)
        (NOT @ANY $COMPARED @ANY OR @BOOL AND @BOOL)
        (@ANY $COMPARED @ANY IS $NOT NULL)
        (@INT1 <> 0 AND 10 / @INT1 > @INT)
        ($HUGE $COMPARED $DECIMAL)
        ($INT $COMPARED $DECIMAL)
        ($HUGE $COMPARED $DOUBLE)
        ($DECIMAL $COMPARED $DOUBLE)
        ($REAL $COMPARED $DOUBLE)
        ($REAL $COMPARED $DECIMAL)
        ($REAL $COMPARED $INT)
        ($INT $NOT IN (#DECIMAL, #INT, #DECIMAL))
        (@REAL $NOT IN (0.05, 0.1, 1.5))
        ($DOUBLE $NOT IN (#DECIMAL, #INT))
        ($INT $COMPARED $NUMERAL)
        ($TEXT $NOT $LIKE $PATTERN)
        ($TEXT $NOT $LIKE $PATTERN)
        ($TEXT $NOT $LIKE @TEXT)
        ($TEXT $NOT $LIKE 'a!%' ESCAPE '!')
        ($TEXT $NOT SIMILAR TO $SIMILAR)
        ($TEXT $MATCHES $REGEX)
        regexp_like($TEXT, $REGEX)
        starts_with($TEXT, $PIECE)
        ($FAR_DATE $COMPARED $FAR_TIMESTAMP)
        ($FAR_DATE $COMPARED $TIMESTAMPTZ)
        ($TIMESTAMP $COMPARED $TIMESTAMPTZ)
        ($FAR_DATE $COMPARED $DATE_TEXT)
        ($FAR_TIMESTAMP $COMPARED '9999-12-31')
        ($TIMESTAMP $COMPARED $MOMENT_TEXT)
        ($TIMESTAMPTZ $COMPARED $MOMENT_TEXT)
        (CAST(@TIMESTAMPTZ AS DATE) $COMPARED #DATE)
        (CAST(@DECIMAL AS INT) $COMPARED #INT)
        (extract(year FROM @FAR_DATE) $COMPARED 2024)
        ($INTERVAL $COMPARED #INTERVAL)
        CAST($INT AS BOOLEAN)
        CAST($TRUTH_TEXT AS BOOLEAN)
        (current_user IS NOT NULL AND current_schema IS NOT NULL)""",
    INT="""
        ($INT + $INT)
        ($INT + $INT)
        ($INT - $INT)
        ($INT * $SIGNED)
        (@INT - @INT * @INT % 3)
        (- $INT)
        ($INT / $DIVISOR)
        ($INT % $DIVISOR)
        ($INT / nullif($INT, 0))
        CASE WHEN $INT1 <> 0 THEN $INT / $INT1 END
        CASE WHEN $INT1 = 0 THEN 0 ELSE $INT % $INT1 END
        mod($INT, $DIVISOR)
        abs($INT)
        ($INT & $INT)
        ($INT | $INT)
        CAST($BOOL AS INT)
        CAST($HUGE % 100 AS INT)
        CAST(@DECIMAL % 1000 AS INT)
        CASE WHEN abs($DOUBLE1) < 2000 THEN CAST($DOUBLE1 AS INT) END
        CASE WHEN abs($REAL1) < 2000 THEN CAST($REAL1 AS INT) END
        CASE WHEN $TEXT1 ~ '^-?[0-9]{1,3}$' THEN CAST($TEXT1 AS INT) END
        CAST($NUMERAL AS INT)
        length($TEXT)
        octet_length($TEXT)
        position($PIECE IN $TEXT)
        strpos($TEXT, $TEXT)
        (ascii($TEXT) % 1000)
        ($DATE - $DATE)
        CAST(extract($DATE_FIELD FROM $FAR_DATE) AS INT)
        width_bucket($DECIMAL, 0, 4, $POSITIVE)""",
    BIGINT="""
        ($BIGINT + $BIGINT)
        ($BIGINT - $INT)
        ($BIGINT * $SIGNED)
        ($BIGINT / nullif($BIGINT, 0))
        ($HUGE % $DIVISOR)
        abs($BIGINT)
        gcd($BIGINT, $BIGINT)
        CAST($INT AS BIGINT)
        CAST($DECIMAL AS BIGINT)
        CAST(CAST($BIGINT AS VARCHAR) AS BIGINT)
        ($FAR_DATE - $FAR_DATE)
        CAST(floor(extract(epoch FROM $TIMESTAMPTZ)) AS BIGINT)""",
    HUGE="""
        ($HUGE / $DIVISOR)
        (- $HUGE)
        abs($HUGE)
        CAST(CAST($HUGE AS DECIMAL(38,0)) AS BIGINT)
        CAST(CAST($HUGE AS VARCHAR) AS BIGINT)""",
    DECIMAL="""
        ($DECIMAL + $DECIMAL)
        ($DECIMAL - $BIGINT)
        (@DECIMAL * @DECIMAL)
        ($DECIMAL * $INT)
        ($INT * $FACTOR)
        (- $DECIMAL)
        ($DECIMAL % nullif(@DECIMAL, 0))
        mod($DECIMAL, $DIVISOR)
        round(@DECIMAL / nullif(@INT, 0), $POSITIVE)
        abs($DECIMAL)
        sign($DECIMAL)
        round($DECIMAL)
        round($DECIMAL, $SIGNED)
        round($BIGINT, $SIGNED)
        trunc($DECIMAL)
        trunc($DECIMAL, $SIGNED)
        floor($DECIMAL)
        ceil($DECIMAL)
        ceiling($DECIMAL)
        coalesce($DECIMAL, $INT)
        greatest($BIGINT, $DECIMAL)
        CASE WHEN $BOOL THEN $INT ELSE $DECIMAL END
        CAST($DECIMAL AS DECIMAL(24,1))
        CAST($BIGINT AS DECIMAL(24,2))
        CAST($INT AS NUMERIC)
        CAST($DECIMAL_NUMERAL AS DECIMAL(8,2))
        CASE WHEN abs($DOUBLE1) < 2000 THEN CAST($DOUBLE1 AS DECIMAL(12,2)) END
        CASE WHEN abs($REAL1) < 2000 THEN round(CAST($REAL1 AS NUMERIC), 1) END
        extract($DATE_FIELD FROM $FAR_DATE)
        extract($DATE_FIELD FROM $FAR_TIMESTAMP)
        extract($DATE_FIELD FROM $TIMESTAMPTZ)
        extract($CLOCK_FIELD FROM $FAR_TIMESTAMP)
        extract($CLOCK_FIELD FROM $TIMESTAMPTZ)
        extract($CLOCK_FIELD FROM $TIME)
        extract($SPAN_FIELD FROM $SPAN)
        extract($SPAN_FIELD FROM $FAR_TIMESTAMP - $FAR_TIMESTAMP)""",
    DOUBLE="""
        ($DOUBLE + $DOUBLE)
        ($DOUBLE - $DOUBLE)
        ($DOUBLE * $DOUBLE)
        ($DOUBLE * $INT)
        ($DOUBLE + $DECIMAL)
        ($DOUBLE + $REAL)
        ($REAL * $DECIMAL)
        ($REAL + $INT)
        ($DOUBLE / nullif($DOUBLE, 0))
        CASE WHEN $DOUBLE1 <> 0 THEN $INT / $DOUBLE1 END
        (- $DOUBLE)
        abs($DOUBLE)
        sign($DOUBLE)
        round($DOUBLE)
        trunc($DOUBLE)
        floor($DOUBLE)
        ceiling($DOUBLE)
        sqrt(abs($DOUBLE))
        coalesce($DOUBLE, $DECIMAL)
        least($DOUBLE, $INT)
        CASE WHEN $BOOL THEN $REAL ELSE $DOUBLE END
        CAST($HUGE % 10000 AS DOUBLE PRECISION)
        CAST($DECIMAL AS DOUBLE PRECISION)
        CAST($REAL AS DOUBLE PRECISION)
        CAST($FLOAT_NUMERAL AS DOUBLE PRECISION)
        CAST(date_part('$DATE_FIELD', $FAR_TIMESTAMP) AS DOUBLE PRECISION)""",
    REAL="""
        ($REAL + $REAL)
        ($REAL * $REAL)
        CASE WHEN $REAL1 <> 0 THEN $REAL / $REAL1 END
        (- $REAL)
        abs($REAL)
        CAST($INT AS REAL)
        CAST($DECIMAL AS REAL)
        CAST($DOUBLE AS REAL)""",
    TEXT="""
        ($TEXT || $TEXT)
        ($TEXT || $INT)
        concat($TEXT, $INT, $TEXT)
        concat_ws($PIECE, $TEXT, $TEXT)
        upper($TEXT)
        lower($TEXT)
        initcap($TEXT)
        reverse($TEXT)
        trim($TEXT)
        trim($SIDE $PIECE FROM $TEXT)
        ltrim($TEXT, $PIECE)
        rtrim($TEXT)
        left($TEXT, $INT)
        right($TEXT, $INT)
        substr($TEXT, $INT)
        substr($TEXT, $SIGNED, $COUNT)
        substring($TEXT FROM $INT FOR $COUNT)
        substring($TEXT FROM $REGEX)
        overlay($TEXT PLACING $PIECE FROM $POSITIVE FOR $COUNT)
        lpad($TEXT, $INT % 9, $PIECE)
        rpad($TEXT, $COUNT)
        repeat($TEXT, $SIGNED)
        replace($TEXT, $PIECE, $TEXT)
        translate($TEXT, 'abé', $PIECE)
        split_part($TEXT, $PIECE, $DIVISOR)
        regexp_replace($TEXT, $REGEX, $REPLACEMENT)
        regexp_replace($TEXT, $REGEX, $REPLACEMENT, $FLAGS)
        md5($TEXT)
        chr(abs($INT) % 26 + 97)
        CAST($HUGE AS VARCHAR)
        CAST($BOOL AS VARCHAR)
        CAST(CAST($DECIMAL AS DECIMAL(24,2)) AS VARCHAR)
        CAST(abs($DOUBLE) AS VARCHAR)
        CAST(abs($REAL) AS VARCHAR)
        CAST($FAR_DATE AS VARCHAR)
        CAST($TIME AS VARCHAR)
        to_char($DATE, $DATE_FORMAT)
        to_char($FAR_TIMESTAMP, $DATE_FORMAT)
        to_char($FAR_TIMESTAMP, $CLOCK_FORMAT)
        to_char($TIMESTAMPTZ, $DATE_FORMAT)
        to_char($TIMESTAMPTZ, $CLOCK_FORMAT)
        to_char(@DECIMAL, $NUMBER_FORMAT)""",
    TIME="""
        ($TIME + $SPAN)
        ($TIME - $SPAN)
        CAST($FAR_TIMESTAMP AS TIME)
        CAST($TIMESTAMPTZ AS TIME)
        CAST(CAST($TIME AS VARCHAR) AS TIME)""",
    DATE="""
        ($DATE + $INT % 100)
        ($DATE - $INT % 100)
        ($COUNT + $DATE)
        CAST($TIMESTAMP AS DATE)
        CAST($TIMESTAMPTZ AS DATE)
        CAST($MOMENT_TEXT AS DATE)
        date($TIMESTAMPTZ)
        CAST(date_trunc($UNIT, $DATE) AS DATE)
        make_date(2024, abs($INT) % 12 + 1, 28)
        to_date(to_char($DATE, 'DD/MM/YYYY'), 'DD/MM/YYYY')""",
    FAR_DATE="""
        ($FAR_DATE - $COUNT)
        CAST($FAR_TIMESTAMP AS DATE)
        date($FAR_TIMESTAMP)
        CAST(CAST($FAR_DATE AS VARCHAR) AS DATE)
        coalesce($FAR_DATE, '9999-12-31')""",
    TIMESTAMP="""
        ($TIMESTAMP + $SPAN)
        ($TIMESTAMP - $SPAN)
        ($SPAN + $TIMESTAMP)
        ($DATE + $SPAN)
        ($DATE - $SPAN)
        ($DATE + $TIME)
        CAST($DATE AS TIMESTAMP)
        CAST($TIMESTAMPTZ AS TIMESTAMP)
        CAST($MOMENT_TEXT AS TIMESTAMP)
        ($TIMESTAMPTZ AT TIME ZONE $ZONE)
        date_trunc($UNIT, $TIMESTAMP)
        date_bin($STRIDE, $TIMESTAMP, #TIMESTAMP)
        coalesce($TIMESTAMP, $DATE)""",
    FAR_TIMESTAMP="""
        ($FAR_TIMESTAMP - $FORWARD)
        ($FAR_DATE - $FORWARD)
        CAST($FAR_DATE AS TIMESTAMP)
        date_trunc($UNIT, $FAR_TIMESTAMP)
        date_bin($STRIDE, $FAR_TIMESTAMP, #TIMESTAMP)
        greatest($FAR_TIMESTAMP, $FAR_DATE)""",
    TIMESTAMPTZ="""
        ($TIMESTAMPTZ + $SPAN)
        ($TIMESTAMPTZ + $SPAN)
        ($TIMESTAMPTZ - $SPAN)
        CAST($DATE AS TIMESTAMPTZ)
        CAST($TIMESTAMP AS TIMESTAMPTZ)
        CAST($MOMENT_TEXT AS TIMESTAMPTZ)
        ($TIMESTAMP AT TIME ZONE $ZONE)
        date_trunc($UNIT, $TIMESTAMPTZ)
        date_trunc($UNIT, $TIMESTAMPTZ)
        CAST(date_trunc($UNIT, $DATE) AS TIMESTAMPTZ)
        date_bin($STRIDE, $TIMESTAMPTZ, #TIMESTAMPTZ)
        date_bin($STRIDE, $TIMESTAMPTZ, #TIMESTAMP)
        to_timestamp($EPOCH + $INT * 900)
        to_timestamp($EPOCH + $FACTOR * 10)
        to_timestamp(to_char($TIMESTAMP, 'YYYY-MM-DD HH24:MI'), 'YYYY-MM-DD HH24:MI')
        coalesce($TIMESTAMPTZ, $TIMESTAMP)
        CASE WHEN $BOOL THEN $DATE ELSE $TIMESTAMPTZ END""",
    SPAN="""
        ($TIMESTAMP - $TIMESTAMP)
        ($TIMESTAMPTZ - $TIMESTAMPTZ)
        ($TIMESTAMPTZ - $TIMESTAMP)
        ($TIMESTAMP - $DATE)
        ($TIME - $TIME)
        age($TIMESTAMP, $TIMESTAMP)
        age($TIMESTAMPTZ, $TIMESTAMPTZ)
        age($DATE, $TIMESTAMP)
        ($SPAN + $SPAN)
        ($SPAN - $SPAN)
        (- $SPAN)
        ($INT % 4 * #SPAN)
        (#SPAN * $FACTOR)
        (#SPAN / $POSITIVE)""",
    INTERVAL="""
        $SPAN
        $SPAN
        $SPAN
        ($INTERVAL + $INTERVAL)
        (- $INTERVAL)
        ($FAR_TIMESTAMP - $FAR_TIMESTAMP)
        age($FAR_TIMESTAMP, $FAR_TIMESTAMP)""",
    QUOTIENT="""
        ($DECIMAL / nullif($DECIMAL, 0))
        ($DECIMAL / $DIVISOR)
        ($BIGINT / $FACTOR)
        CASE WHEN $INT1 <> 0 THEN $DECIMAL / $INT1 END""",
    ROUNDED="""
        sqrt(abs($DECIMAL))
        sqrt(abs($BIGINT))
        cbrt($DOUBLE)
        ln(abs($DOUBLE) + 1)
        ln(abs($DECIMAL) + 2)
        log(abs($BIGINT) + 1)
        log(2, abs($DECIMAL) + 2)
        exp($DECIMAL % 5)
        power($INT, $COUNT)
        power($DECIMAL, $COUNT)
        power(abs($DOUBLE), 0.5)
        ($INT ^ $COUNT)
        (2 * @DECIMAL ^ 2)
        atan($DOUBLE)
        extract(second FROM $FAR_TIMESTAMP)
        extract(second FROM $TIME)
        extract(second FROM $SPAN)
        extract(epoch FROM $FAR_DATE)
        extract(epoch FROM $FAR_TIMESTAMP)
        extract(epoch FROM $TIMESTAMPTZ)
        extract(epoch FROM $TIME)
        extract(epoch FROM $SPAN)""",
    SHOWN="""
        regexp_match($TEXT, $REGEX)
        (SELECT regexp_matches(@TEXT, $REGEX))
        string_to_array($TEXT, $PIECE)
        CAST($HUGE AS DOUBLE PRECISION)
        CAST($HUGE AS REAL)
        ($HUGE + $DECIMAL)
        floor($BIGINT)
        sign($INT)""",
)

TIME_AS_TEXT = lines("""
    CAST($FAR_TIMESTAMP AS VARCHAR)
    CAST($TIMESTAMPTZ AS VARCHAR)
    CAST($SPAN AS VARCHAR)""")

# ~ marks where FILTER and OVER go. PostgreSQL's sum of BIGINT is numeric, which would divide differently.
AGGREGATES = forms(
    BIGINT="""
        count(*)~
        count(*)~
        count($DISTINCT$ANY)~
        count($DISTINCT$ANY)~
        sum($DISTINCT$INT)~
        sum($DISTINCT$INT)~
        CAST(sum($DISTINCT$BIGINT)~ AS BIGINT)""",
    INT="""
        CAST(count(*)~ AS INT)
        CAST(sum($INT)~ AS INT)
        min($INT)~
        max($INT)~
        bit_and($INT)~
        bit_or($INT)~""",
    DECIMAL="""
        sum($DISTINCT$DECIMAL)~
        sum($DECIMAL)~
        round(avg(@INT)~, $POSITIVE)
        round(avg(@DECIMAL)~, $POSITIVE)""",
    BOOL="""
        bool_and($BOOL)~
        bool_or($BOOL)~
        every($BOOL)~""",
    INTERVAL="sum($SPAN)~",
    QUOTIENT="""
        avg($DISTINCT$BIGINT)~
        avg($DISTINCT$DECIMAL)~
        (sum($DECIMAL)~ / nullif(count(*)~, 0))""",
    ACCUMULATED="""
        sum($DISTINCT@DOUBLE)~
        avg(@DOUBLE)~
        avg(@REAL)~
        variance(@INT)~
        var_pop(@DECIMAL)~
        var_samp(@DOUBLE)~
        stddev(@DECIMAL)~
        stddev_pop(@INT)~
        covar_pop(@INT, @INT)~""",
    ACCUMULATED_REAL="sum(@REAL)~",
    SHOWN="sum($BIGINT)~",
)
EXTREMES = ["min($T)~", "max($T)~"]

# These cannot be window functions.
ORDERED_AGGREGATES = forms(
    TEXT="""
        string_agg($TEXT1, $PIECE ORDER BY $TEXT1 $DIRECTION)~
        string_agg($TEXT1, ',' ORDER BY $ANY $DIRECTION, $TEXT1 $DIRECTION)~
        string_agg(DISTINCT @TEXT1, ',' ORDER BY @TEXT1 $DIRECTION)~""",
    ACCUMULATED="percentile_cont($FRACTION) WITHIN GROUP (ORDER BY @INT)~",
    SHOWN="""
        array_agg($DISTINCT@INT1 ORDER BY @INT1 $DIRECTION)~
        array_agg(@TEXT1 ORDER BY @ANY $DIRECTION, @TEXT1 $DIRECTION)~""",
)
ORDERED_OF_ANY_TYPE = [
    "mode() WITHIN GROUP (ORDER BY $T)~",
    "percentile_disc($FRACTION) WITHIN GROUP (ORDER BY $T $DIRECTION)~",
]

# Window functions that give tied rows the same value.
RANKS = forms(
    BIGINT="""
        rank()~
        dense_rank()~
        (rank()~ - dense_rank()~ - 1)""",
    ROUNDED="""
        percent_rank()~
        cume_dist()~""",
)
# Window functions that need a total order.
POSITIONS = forms(
    BIGINT="""
        row_number()~
        row_number()~
        (row_number()~ / 2)""",
    INT="ntile($POSITIVE)~",
    DECIMAL="lag($INT, 1, $FACTOR)~",
)
POSITIONS_OF_ANY_TYPE = lines("""
    lag($T)~
    lead($T)~
    lag($T, $SIGNED)~
    lead($T, $SIGNED, #T)~
    lag($T, $COUNT, @T)~
    first_value($T)~
    last_value($T)~
    nth_value($T, $POSITIVE)~""")

# Each fails on some values. It is all that its query shows, so no order of evaluation can spare it.
FALLIBLE = lines("""
    @INT / @INT
    @BIGINT % @INT
    @DECIMAL % @DECIMAL
    @DOUBLE / @DOUBLE
    @REAL / @REAL
    CAST(@HUGE AS BIGINT) + @HUGE
    CAST(@HUGE AS BIGINT) * @INT
    CAST(@HUGE AS INT)
    CAST(@DOUBLE AS BIGINT)
    CAST(@DECIMAL AS DECIMAL(3,2))
    CAST(@TEXT AS INT)
    CAST(@TEXT AS DOUBLE PRECISION)
    CAST(@TEXT AS BOOLEAN)
    CAST(@TEXT AS DATE)
    sqrt(@DOUBLE)
    sqrt(@INT)
    ln(@INT) > 1
    power(@INT, -0.5) > 1
    substr(@TEXT, 1, @INT)
    split_part(@TEXT, ',', @INT)
    make_date(2023, @INT, 30)""")
