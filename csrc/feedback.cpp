// Rounds a block of columns in turn, passing each error on to the columns that follow.
