"""What happens around a fetch: seeding, gathering, threads, transport and restart."""
