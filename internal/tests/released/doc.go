// Package released tests the command and the Python client of an earlier commit against today's, in both directions.
package released
