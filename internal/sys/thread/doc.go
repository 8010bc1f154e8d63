// Package thread tells the process's threads apart.
package thread
