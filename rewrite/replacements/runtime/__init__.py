"""What happens when a fused operator is called. Nothing here imports a back end."""
