-- PostgreSQL's functions that tools call to learn about a database. Each line defines one by an expression, in which a, b, c
-- and d are its arguments. fact(kind, key) is what the catalog says, as the reader sees it. "rows" gives a row for each element.

_pg_name_part(a) = CASE WHEN a LIKE '"%' THEN replace(substr(a, 2, length(a) - 2), '""', '"') ELSE lower(trim(a)) END
_pg_name_parts(a) = CASE WHEN a IS NOT NULL THEN array_remove(ARRAY[_pg_name_part(a[1]), _pg_name_part(a[2]), _pg_name_part(a[3])], NULL) END
array_lower(a, b) = CASE WHEN array_length(a, b) > 0 THEN 1 END
array_upper(a, b) = array_length(a, b)::int
col_description(a, b) = fact('column comment', a::regclass::bigint || '.' || b)
current_schemas(a) = CASE WHEN a THEN ARRAY['pg_catalog', current_schema()] ELSE ARRAY[current_schema()] END
current_setting(a) = fact('setting', lower(a))
current_setting(a, b) = current_setting(a)
format_type(a, b) = CASE WHEN a IN (1700, 1231) AND b::int >= 4 THEN 'numeric(' || (b::int - 4) / 65536 || ',' || (b::int - 4) % 65536 || ')' || CASE WHEN a = 1231 THEN '[]' ELSE '' END ELSE fact('regtype name', a) END
generate_subscripts(a, b) = rows generate_series(1, array_length(a, b))
getdatabaseencoding() = 'UTF8'::text
has_any_column_privilege(a, b) = has_table_privilege(a, b)
has_any_column_privilege(a, b, c) = has_table_privilege(a, b, c)
has_column_privilege(a, b, c) = has_table_privilege(a, c)
has_column_privilege(a, b, c, d) = has_table_privilege(a, b, d)
has_database_privilege(a, b) = b ~* 'connect'
has_database_privilege(a, b, c) = c ~* 'connect'
has_function_privilege(a, b) = true
has_function_privilege(a, b, c) = true
has_schema_privilege(a, b) = b ~* 'usage' AND to_regnamespace(a) IS NOT NULL
has_schema_privilege(a, b, c) = CASE WHEN a::text = current_user THEN has_schema_privilege(b, c) END
has_table_privilege(a, b) = b ~* fact('privileges', to_regclass(a))
has_table_privilege(a, b, c) = CASE WHEN a::text = current_user THEN has_table_privilege(b, c) END
make_time(a, b, c) = (a || ':' || b || ':' || c)::time
obj_description(a) = fact('comment', a)
obj_description(a, b) = obj_description(a)
parse_ident(a) = _pg_name_parts(regexp_match(a::text, '^("(?:[^"]|"")*"|[^."]+)(?:\.("(?:[^"]|"")*"|[^."]+))?(?:\.("(?:[^"]|"")*"|[^."]+))?$'))
pg_advisory_unlock_all() = ''::text
pg_backend_pid() = current_setting('backend_pid')::int
pg_client_encoding() = 'UTF8'::text
pg_collation_is_visible(a) = true
pg_database_size(a) = NULL::bigint
pg_encoding_to_char(a) = 'UTF8'::text
pg_function_is_visible(a) = true
pg_get_constraintdef(a) = fact('definition', a)
pg_get_constraintdef(a, b) = pg_get_constraintdef(a)
pg_get_expr(a, b) = a::text
pg_get_expr(a, b, c) = a::text
pg_get_function_arguments(a) = NULL::text
pg_get_function_identity_arguments(a) = NULL::text
pg_get_function_result(a) = NULL::text
pg_get_functiondef(a) = NULL::text
pg_get_indexdef(a) = fact('definition', a)
pg_get_indexdef(a, b, c) = fact('definition', CASE WHEN b = 0 THEN a::text ELSE a || '.' || b END)
pg_get_keywords() = rows string_to_array('agent person register subscribe', ' ')
pg_get_partkeydef(a) = NULL::text
pg_get_ruledef(a) = NULL::text
pg_get_ruledef(a, b) = NULL::text
pg_get_serial_sequence(a, b) = NULL::text
pg_get_statisticsobjdef_columns(a) = NULL::text
pg_get_triggerdef(a) = NULL::text
pg_get_triggerdef(a, b) = NULL::text
pg_get_userbyid(a) = fact('regrole name', a)
pg_get_viewdef(a) = fact('definition', to_regclass(a))
pg_get_viewdef(a, b) = pg_get_viewdef(a)
pg_has_role(a, b) = coalesce(pg_get_userbyid(a), a::text) = current_user
pg_has_role(a, b, c) = CASE WHEN a::text = current_user THEN pg_has_role(b, c) END
pg_indexes_size(a) = NULL::bigint
pg_is_in_recovery() = false
pg_is_other_temp_schema(a) = false
pg_my_temp_schema() = 0
pg_partition_ancestors(a) = rows array_remove(ARRAY[a::bigint], a::bigint)
pg_relation_is_publishable(a) = false
pg_relation_size(a) = NULL::bigint
pg_size_pretty(a) = a || ' bytes'
pg_stat_get_numscans(a) = NULL::bigint
pg_table_is_visible(a) = fact('is visible', a)::boolean
pg_table_size(a) = NULL::bigint
pg_tablespace_location(a) = ''::text
pg_total_relation_size(a) = NULL::bigint
pg_type_is_visible(a) = true
quote_ident(a) = CASE WHEN a ~ '^[a-z_][a-z0-9_]*$' AND a !~ '^(all|and|any|array|as|asc|between|case|cast|check|column|create|default|desc|distinct|do|else|end|false|for|from|full|grant|group|having|in|inner|into|is|join|left|like|limit|not|null|offset|on|only|or|order|outer|right|select|table|then|time|timestamp|to|true|union|user|using|values|when|where|window|with)$' THEN a::text ELSE '"' || replace(a, '"', '""') || '"' END
quote_literal(a) = '''' || replace(a::text, '''', '''''') || ''''
quote_nullable(a) = coalesce(quote_literal(a), 'NULL')
shobj_description(a, b) = NULL::text
to_regclass(a) = coalesce(fact('regclass', a), fact('regclass', lower(a::text)))::bigint
to_regnamespace(a) = coalesce(fact('regnamespace', a), fact('regnamespace', lower(a::text)))::bigint
to_regproc(a) = fact('regproc', a)::bigint
to_regrole(a) = fact('regrole', a)::bigint
to_regtype(a) = fact('regtype', lower(a::text))::bigint
txid_current() = current_commit()
