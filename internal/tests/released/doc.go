// Package released tests that the first release's programs run on this tree, and that its command and Python client
// work with today's, in both directions.
package released
