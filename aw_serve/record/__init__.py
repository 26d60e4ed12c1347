"""The record: what the SQL database keeps of runs that have ended or parked. `database.Record` is the way in.

Only `values`, `quotes`, `rows` and `words` may be imported when there is no database, since the rest load SQLAlchemy.
"""
