"""The one package that knows MLflow: runs, packaged models and the registry."""
