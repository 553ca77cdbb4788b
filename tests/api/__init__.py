"""The routes, as clients and their SDKs use them."""
