// Package manual tests the manual's Go blocks, names and links against the code.
package manual
