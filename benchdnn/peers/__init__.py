"""--peers: pydnn beside other libraries, on the same problems. Drivers supply the entries."""
