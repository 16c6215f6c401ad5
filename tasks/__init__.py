"""One thin Prefect task for each step of a build or a training run. Not public: use the flows."""
