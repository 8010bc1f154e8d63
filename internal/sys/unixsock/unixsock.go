// Package unixsock handles what a Unix socket carries besides bytes: who the peer is, and descriptors.
package unixsock
