"""The jobs: training, evaluation, detection and export."""
