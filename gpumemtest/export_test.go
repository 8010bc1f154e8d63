package gpumemtest

// Watch is Open for a device that is open already.
var Watch = watch
