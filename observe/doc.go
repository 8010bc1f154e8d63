// Package observe shows a device's memory in the tools that Go and PyTorch programmers already use.
//
//   - [StartProfile] attributes memory to call stacks, for go tool pprof, out-of-memory errors and leak reports.
//   - [NewCollector] gives Prometheus metrics, and [NewServerCollector] those of a server's models and members.
//   - [StartHistory] keeps the latest allocations, and writes them as an RMM log or a PyTorch snapshot.
//   - [StartLog] streams an RMM log. Setting GPUMEM_TRACE to a path does that for any program, even one that
//     does not import this package.
//   - [NewHandler] serves a page of charts, with links to the profile and the history.
//
// Each can be started and closed while the device is in use, several can run at once, and any goroutine may call anything.
// Wrapped memory and the device's own staging memory are left out.
package observe
