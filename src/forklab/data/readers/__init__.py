"""Reading files, addresses and Hub data sets into rows."""
