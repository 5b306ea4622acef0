"""The real daemon on made-up hosts, under seeded faults that overlap. See CONTRIBUTING.md."""
