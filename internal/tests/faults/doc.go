// Package faults has only tests: of what every package does when a driver call fails or the device is lost.
package faults
