"""Execution of a plan of analyses, in this process, in local worker processes or on a Dask cluster."""
