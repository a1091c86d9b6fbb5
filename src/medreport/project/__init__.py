"""A project folder: its `params.yaml`, its layout and the stages that DVC calls."""
