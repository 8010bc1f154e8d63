package main

import "regexp"

var (
	urlPassword = regexp.MustCompile(`(?i)(https?:/+)[^\s"/]+@`)
	urlQuery    = regexp.MustCompile(`(?i)(https?:/[^\s"?]*\?)[^\s"]*[^\s":;,]`)

	anyTangle   = regexp.MustCompile(`[^\s"]*\?[^\s"]*@[^\s"]*`) // Either side of it may be the secret.
	anyPassword = regexp.MustCompile(`[^\s"]+@`)
	anyTail     = regexp.MustCompile(`(://|\?)[^\s"]+`)
)

// hideURLSecrets is for any error, which may quote a URL that was given in place of a socket or a file.
func hideURLSecrets(text string) string {
	return urlPassword.ReplaceAllString(urlQuery.ReplaceAllString(text, "$1…"), "$1…@")
}

// hideArgumentSecrets is for usage errors, which quote arguments: any of them may be a URL, or what a typo left of one.
func hideArgumentSecrets(text string) string {
	text = anyTangle.ReplaceAllString(text, "…")
	return anyPassword.ReplaceAllString(anyTail.ReplaceAllString(text, "$1…"), "…@")
}
