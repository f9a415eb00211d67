"""`FileStream`: which files each reader gets, how it reads them, and how other readers take over what is left."""
