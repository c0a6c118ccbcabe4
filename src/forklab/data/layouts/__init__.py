"""Reading a row as a document, a chat, a pair or a problem, whatever its layout."""
