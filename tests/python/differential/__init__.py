"""Seeded random queries, which must get the same answer from asofdb as from PostgreSQL.

    cd tests/python && ../../.venv/bin/python ../services.py ../../.venv/bin/python -m differential --count 10000

The differences that docs/sql.md lists are allowed for in `value_types`, `forms` and `compare`, and no others.
"""
