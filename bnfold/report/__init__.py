"""What bnfold tells its user: records, the words for them, and the HTML page.

It imports `errors`, and from `engine` the records of why a layer stays.
"""
