// HTTP servers in Go: `handlers nested_handler|afterwork`.
package main

import (
	"fmt"
	"log"
	"net/http"
	"os"
	"sync"
	"time"
)

// Every handler runs under one mutex, and at last one handler calls another.
func nestedHandler() http.HandlerFunc {
	var mutex sync.Mutex
	var handle http.HandlerFunc
	visits := 0
	handle = func(response http.ResponseWriter, request *http.Request) {
		mutex.Lock()
		defer mutex.Unlock()
		if visits++; visits == 20 {
			if err := os.WriteFile("mark", fmt.Appendln(nil, os.Getpid()), 0o644); err != nil {
				log.Fatal(err)
			}
			handle(response, request)
		}
		fmt.Fprint(response, "hello")
	}
	return handle
}

// Healthy. It answers at once, and leaves a goroutine to finish 10 s later.
func afterwork() http.HandlerFunc {
	return func(response http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(response, "accepted")
		go func() {
			time.Sleep(10 * time.Second)
			log.Println("done")
		}()
	}
}

func main() {
	handlers := map[string]func() http.HandlerFunc{"nested_handler": nestedHandler, "afterwork": afterwork}
	log.Fatal(http.ListenAndServe("127.0.0.1:8000", handlers[os.Args[1]]()))
}
