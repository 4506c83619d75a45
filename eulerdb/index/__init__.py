"""k-d trees and IVF indexes on arrays, without a database. docs/index.md explains them."""
