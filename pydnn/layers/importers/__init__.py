"""From other frameworks' models and files to layers. An import is right, or it is refused."""
