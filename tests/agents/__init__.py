"""What coding agents need of the Responses and Messages APIs."""
