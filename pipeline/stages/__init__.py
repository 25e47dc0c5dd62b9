"""Pipeline stages. Each loads its inputs, calls the algorithms in `tasks`, and returns a record."""
