"""What every source is made of: fields, lazy columns and bundles of them."""
