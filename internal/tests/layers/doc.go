// Package layers is a test that holds the module's imports to the tables in docs/design.md.
package layers
