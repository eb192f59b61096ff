"""`python -m farspan`, which is how the supervisor starts each service."""

from farspan.services.cli import main

if __name__ == "__main__":
    main()
