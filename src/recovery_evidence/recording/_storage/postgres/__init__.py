"""A store in one schema of a PostgreSQL database. Only this package imports psycopg."""
