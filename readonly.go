package gpumem

// AsReadOnly is the same owner or view, through which writes fail with [ErrReadOnly]; b itself stays as it was.
// Giving it to [Stream.Run] says that the function only reads it, which package gpumemtest takes on trust.
func (b Buffer) AsReadOnly() Buffer { return bufferOf(b.core().AsReadOnly()) }
