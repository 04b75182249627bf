"""The checks of `corex-ops doctor`. Each gives plain data, and adds to the findings."""
