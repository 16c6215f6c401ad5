"""The ingest stage: `inputs` finds the files, `readers` streams their values, and `schemas` makes records of those."""
