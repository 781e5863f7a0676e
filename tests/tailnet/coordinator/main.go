// A coordination server for the lab: Tailscale's own test server, with a DERP relay and STUN.
//
// Usage: coordinator ADDRESS. It serves clients on port 80 of that address, and these for the tests:
//
//	POST /lab/key            the body becomes the one auth key that is accepted
//	POST /lab/by-hand        later logins must visit a URL, and new devices be approved
//	POST /lab/visit          the body, such a URL, counts as visited
//	GET  /lab/devices        the devices, as JSON
//	POST /lab/approve/HOST   that host's device is approved
//	POST /lab/expiry/HOST    the body, in Unix seconds, becomes the expiry of that host's key
//	POST /lab/route/HOST     the body, CIDRs between spaces, becomes that host's approved routes
package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"tailscale.com/derp/derpserver"
	"tailscale.com/net/stunserver"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/dnstype"
	"tailscale.com/types/key"
	"tailscale.com/util/must"
)

func main() {
	address := os.Args[1]
	splitDNS := map[string][]*dnstype.Resolver{"office.example": {{Addr: "172.30.0.7"}}}
	control := &testcontrol.Server{
		ExplicitBaseURL: "http://" + address,
		DERPMap:         serveRelay(address),
		DNSConfig:       &tailcfg.DNSConfig{Proxied: true, Domains: []string{"lab.ts.net"}, Routes: splitDNS},
		MagicDNSDomain:  "lab.ts.net",
		AllOnline:       true,
		TagOwners:       map[string][]string{},
	}
	withHost := func(change func(node *tailcfg.Node, body string)) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			body, found := bodyOf(r), false
			for _, node := range control.AllNodes() {
				if node.Hostinfo.Hostname() == r.PathValue("host") {
					change(node, body)
					found = true
				}
			}
			if !found {
				http.NotFound(w, r)
			}
		}
	}

	http.Handle("/", control)
	http.HandleFunc("POST /lab/key", func(_ http.ResponseWriter, r *http.Request) {
		control.RequireAuthKey = bodyOf(r)
	})
	http.HandleFunc("POST /lab/by-hand", func(http.ResponseWriter, *http.Request) {
		control.RequireAuth = true
		control.RequireMachineAuth = true
	})
	http.HandleFunc("POST /lab/visit", func(w http.ResponseWriter, r *http.Request) {
		if !control.CompleteAuth(bodyOf(r)) {
			http.NotFound(w, r)
		}
	})
	http.HandleFunc("GET /lab/devices", func(w http.ResponseWriter, _ *http.Request) {
		devices := []map[string]any{}
		for _, node := range control.AllNodes() {
			devices = append(devices, map[string]any{
				"id":   node.StableID,
				"host": node.Hostinfo.Hostname(),
				"tags": append([]string{}, node.Tags...),
			})
		}
		json.NewEncoder(w).Encode(devices)
	})
	http.Handle("POST /lab/approve/{host}", withHost(func(node *tailcfg.Node, _ string) {
		node.MachineAuthorized = true
		control.UpdateNode(node)
	}))
	http.Handle("POST /lab/expiry/{host}", withHost(func(node *tailcfg.Node, body string) {
		node.KeyExpiry = time.Unix(must.Get(strconv.ParseInt(body, 10, 64)), 0)
		control.UpdateNode(node)
	}))
	http.Handle("POST /lab/route/{host}", withHost(func(node *tailcfg.Node, body string) {
		var routes []netip.Prefix
		for _, route := range strings.Fields(body) {
			routes = append(routes, netip.MustParsePrefix(route))
		}
		control.SetSubnetRoutes(node.Key, routes)
	}))
	log.Fatal(http.ListenAndServe(net.JoinHostPort(address, "80"), nil))
}

func bodyOf(r *http.Request) string {
	return string(must.Get(io.ReadAll(r.Body)))
}

func serveRelay(address string) *tailcfg.DERPMap {
	http.HandleFunc("/derp/", derpserver.ProbeHandler)
	http.Handle("/derp", derpserver.Handler(derpserver.New(key.NewNode(), log.Printf)))
	// With all the other routes, since a client that dials again within minutes insists on port 443.
	relay := httptest.NewUnstartedServer(http.DefaultServeMux)
	relay.Listener.Close()
	relay.Listener = must.Get(net.Listen("tcp", net.JoinHostPort(address, "443")))
	// DERP takes over the connection, which HTTP/2 does not allow.
	relay.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){}
	relay.StartTLS()

	stun := stunserver.New(context.Background())
	must.Do(stun.Listen(net.JoinHostPort(address, "3478")))
	go stun.Serve()

	node := &tailcfg.DERPNode{
		Name:             "lab",
		RegionID:         1,
		HostName:         address,
		IPv4:             address,
		IPv6:             "none",
		InsecureForTests: true,
	}
	region := &tailcfg.DERPRegion{RegionID: 1, RegionCode: "lab", Nodes: []*tailcfg.DERPNode{node}}
	return &tailcfg.DERPMap{Regions: map[int]*tailcfg.DERPRegion{1: region}}
}
