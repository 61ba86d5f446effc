"""How routes are declared, request bodies read and errors sent."""
